"""Running a test many times: the search for a failing schedule, its shrinker and tokens, and the fault sweep."""
