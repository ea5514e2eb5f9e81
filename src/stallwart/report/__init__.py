"""Records a run's timeline, and turns a run into a page, a bug report or an archive."""
