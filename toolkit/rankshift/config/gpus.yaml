# The GPUs that `rankshift plan` knows. docs/planning.md explains the keys, and how to add a GPU.
# The figures are the makers', as collected in stas00/ml-engineering and in OLCF's guide to Frontier.
# The best products were measured for the former. A figure marked * is recalled or inferred.
a100: &a100
  tflops: 312
  product_tflops: 271
  memory_gib: 79
  memory_gb_per_s: 2000
  host_gb_per_s: 31
  link_gb_per_s: 300
  network_gb_per_s: 25  # *
a100-40:
  <<: *a100
  memory_gib: 40
  memory_gb_per_s: 1555  # *
a100-64:
  <<: *a100
  memory_gib: 64
  memory_gb_per_s: 1640  # *
h100: &h100
  tflops: 989
  product_tflops: 795
  memory_gib: 79
  memory_gb_per_s: 3350
  host_gb_per_s: 63
  link_gb_per_s: 450
  network_gb_per_s: 50
h200:
  <<: *h100
  memory_gib: 140
  memory_gb_per_s: 4800
gh200: &gh200
  tflops: 989
  product_tflops: 829
  memory_gib: 95
  memory_gb_per_s: 4000
  host_gb_per_s: 450
  link_gb_per_s: 450
  network_gb_per_s: 25  # *
gh200-141:
  <<: *gh200
  memory_gib: 140
  memory_gb_per_s: 4800
b200:
  tflops: 2250
  product_tflops: 1745
  memory_gib: 178
  memory_gb_per_s: 8000
  host_gb_per_s: 63  # *
  link_gb_per_s: 900
  network_gb_per_s: 50
# One die, which Slurm counts as a GPU. Its links carry 50 to 200 GB/s, by the pair.
mi250x:
  tflops: 191.5
  memory_gib: 64
  memory_gb_per_s: 1640
  host_gb_per_s: 36
  link_gb_per_s: 100
  network_gb_per_s: 12.5  # *
# It has a link of 128 GB/s to each of three others. A copy to the host is one within its memory.
mi300a:
  tflops: 981
  memory_gib: 128
  shares_memory: true
  memory_gb_per_s: 5300
  host_gb_per_s: 1000  # *
  link_gb_per_s: 384
  network_gb_per_s: 25  # *
