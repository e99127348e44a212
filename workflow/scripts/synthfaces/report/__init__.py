"""The tables, figures and HTML pages of a study."""
