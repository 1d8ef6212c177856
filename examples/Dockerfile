# From the repository's root: docker build -f examples/Dockerfile -t seq2onnx .
FROM python:3.12-slim

COPY pyproject.toml hatch_build.py README.md LICENSE /build/
COPY src /build/src
# The image has no C compiler, so pip fetches one to build the kernels, and does not keep it.
RUN pip install --no-cache-dir '/build[serve]' && rm -r /build \
    && useradd --create-home seq2onnx && install -d -o seq2onnx /cache

USER seq2onnx
ENV HF_HOME=/cache/hub SEQ2ONNX_CACHE=/cache/exports
VOLUME /cache
EXPOSE 5000
ENTRYPOINT ["seq2onnx", "serve", "--host", "0.0.0.0", "--port", "5000", "--precision", "int8"]
CMD ["google-t5/t5-small"]
