"""What a run tells its user: on the terminal, as JSON, CSV and JUnit, as a page and in pictures."""
