"""A minimal Typer and redis-py command, as the baseline for start-up time."""

import os

import redis
import typer

app = typer.Typer()


@app.command()
def ping() -> None:
    print(redis.Redis.from_url(os.environ["FARM_URL"]).ping())


if __name__ == "__main__":
    app()
