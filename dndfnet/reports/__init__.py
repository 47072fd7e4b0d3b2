"""From the results of scoring to a verdict, tables, figures and a page."""
