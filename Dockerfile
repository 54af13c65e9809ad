FROM python:3.11-slim

# PyPI's torch for Linux brings several GB of CUDA that the app never uses.
ARG TORCH_INDEX_URL=https://download.pytorch.org/whl/cpu

RUN useradd --create-home --uid 1000 user
USER user
ENV HOME=/home/user \
    PATH=/home/user/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    PYTHONUNBUFFERED=1 \
    SYSTEM=spaces \
    GRADIO_SERVER_NAME=0.0.0.0 \
    GRADIO_SERVER_PORT=7860
RUN mkdir /home/user/app && python -m venv /home/user/venv
WORKDIR /home/user/app

COPY --chown=user requirements.txt .
RUN pip install --index-url "$TORCH_INDEX_URL" "$(grep '^torch==' requirements.txt)" \
    && pip install -r requirements.txt "gradio[mcp]"

COPY --chown=user . .
RUN python -m inspector.operations.warmup

EXPOSE 7860
CMD ["python", "app.py"]
