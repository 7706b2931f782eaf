"""Run a shared farm's tasks as their submitter, in a process that holds no secret and enforces nothing."""
