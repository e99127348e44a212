# Audit somebody else's synthetic set against its generator's training images. Nothing is trained.
# `synthfaces audit REAL SYNTHETIC` does the same without a config; see docs/audit.md.
datasets:
  source: {path: data/source}
  synthetic: {path: data/synthetic, derived_from: source}

recognizers:
  # A judge should not have been trained on the source's identities.
  judge: {weights: cvlface-ir101-webface4m}
  # To learn how useful the set is for training, uncomment these and the benchmark.
  # on_source: {train_on: source}
  # on_synthetic: {train_on: synthetic}

benchmarks:
  # lfw: {path: data/lfw.bin}

evaluation:
  judges: [judge]
  reference: source

# To write out only the identities that pass the gate:
# release: [synthetic]
