FROM python:3.12-slim AS build
RUN pip install --no-cache-dir uv
ENV UV_PROJECT_ENVIRONMENT=/opt/bidloop UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1
WORKDIR /source
# The dependencies come first, so that a change of the code does not install them again.
COPY pyproject.toml uv.lock README.md ./
# PyTorch, which images need, would add several GB.
ARG EXTRAS="--all-extras --no-extra creatives"
RUN uv sync --frozen --no-dev $EXTRAS --no-install-project
COPY agents agents
COPY bidloop bidloop
COPY bidloop_contract bidloop_contract
COPY online_models online_models
COPY state state
COPY streams streams
RUN uv sync --frozen --no-dev $EXTRAS --no-editable

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home bidloop && install -d -o bidloop -g bidloop /data
COPY --from=build /opt/bidloop /opt/bidloop
COPY examples/bidder.py examples/exchange.py /opt/examples/
# numba cannot keep its compiled kernels beside the code, which this user may not write to.
ENV PATH=/opt/bidloop/bin:$PATH NUMBA_CACHE_DIR=/data/.kernels ORT_DISABLE_TELEMETRY=1
USER 10001
WORKDIR /data
EXPOSE 9464
ENTRYPOINT ["bidloop"]
CMD ["--help"]
