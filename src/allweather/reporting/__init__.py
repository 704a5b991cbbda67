"""Pages, charts, clips and tables, made from stored files alone."""
