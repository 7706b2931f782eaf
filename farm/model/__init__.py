"""Data types and parsers for jobs, sweeps, selectors and configuration. No module uses Redis or Celery."""
