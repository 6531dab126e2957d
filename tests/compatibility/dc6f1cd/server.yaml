# Every key that this release accepts, with a value other than its default where there is one.
format_version: 1
api_key: [first-key, second-key]
allowed_origins: [https://app.example]
allowed_media_domains: images.example.com
allowed_media_networks: [10.0.0.0/8, "fd00::/8"]
trust_request_chat_template: true
trust_request_mm_kwargs: true
max_request_bytes: 1000000
max_queued_bytes: 2000000
max_n: 16
media_timeout: 2.5
start_timeout: 90
shutdown_timeout: 0
models:
  - model: org/first
    served_model_name: [first, org/alias]
    replicas: 2
    num_cpus: 3
    resources: {large_node: 0.5}
    max_num_queued_reqs: 77
    revision: v1.0
    download_dir: downloads
    hf_token: not-a-token
    hf_overrides: {text_config: {rope_theta: 1000000.0}}
    trust_remote_code: true
    model_impl: transformers
    chat_template: "{{ messages[0].content }}"
    device: cuda
    dtype: bfloat16
    quantization: int8
    enforce_eager: false
    tensor_parallel_size: 4
    placement_timeout: 45.5
    num_threads: 6
    seed: 7
    max_model_len: 4096
    max_num_seqs: 24
    max_num_batched_tokens: 512
    max_num_batched_tiles: 9
    max_logprobs: 5
    gpu_memory_utilization: 0.8
    kv_cache_memory_bytes: 33554432
    block_size: 32
    enable_prefix_caching: false
    mm_processor_cache_gb: 0.125
    detail: low
    mm_processor_kwargs: {num_crops: 4}
    limit_mm_per_prompt: {image: 3, video: 0}
    max_image_pixels: 5000000
    max_image_bytes: 6000000
    allowed_local_media_path: .

  # These keys exclude `replicas` and `tensor_parallel_size`.
  - model: org/second
    served_model_name: second
    device: cuda:1
    gpu_share: 0.25
    max_model_len: 8k
    dtype: float
    hf_token: false
    autoscaling:
      min_replicas: 0
      max_replicas: 4
      initial_replicas: 2
      target_ongoing_requests: 1.5
      upscale_delay_s: 5
      downscale_delay_s: 60

  # vLLM's spellings, and its keys that have no effect here.
  - model: org/third
    model_impl: vllm
    dtype: half
    max_model_len: 8K
    swap_space: 4
    distributed_executor_backend: ray
    image_input_type: pixel_values
    image_input_shape: 1,3,336,336
    image_feature_size: 576
    image_token_id: 32000
    enable_chunked_prefill: true
    disable_custom_all_reduce: true
    disable_log_stats: true
    chat_template_content_format: auto
    generation_config: auto
    kv_cache_dtype: auto
    load_format: safetensors
    pipeline_parallel_size: 1
    scheduling_policy: fcfs
    tokenizer_mode: auto

  # A null selects the default.
  - {model: org/fourth, max_model_len: auto, max_num_seqs: null, replicas: null}

  - org/fifth
