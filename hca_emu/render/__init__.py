"""Things to look at: diagrams, tables, captures and the timeline page."""
