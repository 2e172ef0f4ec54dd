"""One function for each rule. The rule's script and the stage's command both call it."""
