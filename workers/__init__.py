"""The processes of a node: a supervisor and its children, the Celery worker, the agent and the runners."""
