FROM vllm/vllm-openai:v0.36.0
COPY . /opt/vllm-overlay
RUN uv pip install --system /opt/vllm-overlay && vllm-overlay apply
