"""One module for each kind of file. Each gives the array as it is stored."""
