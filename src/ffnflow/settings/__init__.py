"""Typed, frozen settings: what a config may say, and what each stage is given."""
