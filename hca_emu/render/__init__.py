"""Things to look at: diagrams, tables and the timeline page."""
