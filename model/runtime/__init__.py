"""Device selection and atomic file output."""
