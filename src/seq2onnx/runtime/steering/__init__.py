"""From the options that speak of text (choices, glossary, protect) to constraints on tokens."""
