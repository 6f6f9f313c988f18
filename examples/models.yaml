# For `tokenmill serve` and `tokenmill deploy`. On a cluster, each model reserves one CPU.
version: 1
models:
  - name: chat
    model: HuggingFaceTB/SmolLM2-360M-Instruct
    quantization: q8
    defaults:
      temperature: 0.2
  - name: embed
    model: sentence-transformers/all-MiniLM-L6-v2
