"""Specs, formulas and plans: the frozen data that the stages of the compiler exchange."""
