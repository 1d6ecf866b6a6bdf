# The server: the API, the web page and the database. It has no torch, and measures through Ray.
# From the repository's root: docker build -f docker/Dockerfile -t moetune-server .

# Ray needs the same minor version of Python, and the same Ray, on every node.
ARG PYTHON=3.12
FROM python:${PYTHON}-slim
ARG RAY=2.61.0

WORKDIR /opt/moetune
COPY pyproject.toml docker/server_requirements.py ./
RUN python server_requirements.py pyproject.toml > requirements.txt \
    && pip install --no-cache-dir -r requirements.txt "ray==${RAY}"
COPY . source
RUN pip install --no-cache-dir --no-deps ./source \
    && useradd --create-home moetune \
    && install -d -o moetune /data

USER moetune
WORKDIR /data
ENV MOETUNE_DB=/data/moetune.db
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=60s CMD ["python", "-c", \
    "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/healthz', timeout=5)"]
# Refuses to start without MOETUNE_TOKEN.
CMD ["moetune", "serve", "--host", "0.0.0.0"]
