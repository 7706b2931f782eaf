# farm alone. Build on it to add the programs that your tasks run.
FROM python:3.15-slim AS base

COPY requirements/run.txt /tmp/run.txt
RUN pip install --no-cache-dir --requirement /tmp/run.txt

COPY pyproject.toml _farm_command.py LICENSE README* /tmp/source/
COPY farm /tmp/source/farm
COPY farm_pickling /tmp/source/farm_pickling
COPY workers /tmp/source/workers
RUN pip install --no-cache-dir --no-deps /tmp/source
ENV FARM_HOME=/state
WORKDIR /work

# The image of a shared farm runs as root. Replace the two example accounts with your own.
FROM base AS shared
RUN apt-get update && apt-get install --yes --no-install-recommends redis-server && rm -r /var/lib/apt/lists/* \
    && useradd --create-home --uid 2001 alice && useradd --create-home --uid 2002 bob \
    && chmod 700 /home/* && install -d -m 700 -o root -g root /state /join
WORKDIR /

FROM base
RUN useradd --create-home --uid 1000 farm && install -d -o farm -g farm /state /work
USER farm
CMD ["farm", "node", "start"]
