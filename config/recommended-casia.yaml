# The method of recommended.yaml at the size of CASIA-WebFace: 10,000 new identities with 50 images each.
# It has not been run, and its sizes are a starting point that nobody has tuned.
# `synthfaces plan` projects its GPU hours and disk.
datasets:
  photos: {path: data/faces_webface_112x112, licence: non-commercial research}
  # The judge is left out of the selection, so that its gate is an independent test.
  candidates:
    generator: deformer
    method: new_identities
    recipe: small
    identities: 10000
    images_per_identity: 50
    size: 112
    guide: authentic
  fresh: {gated: candidates}

generators:
  deformer:
    method: deformer
    train_on: photos
    conditioned_on: authentic
    resolution: 112
    width: 256
    identity_size: 256
    latent_size: 128
    latent_nats: 160
    steps: 75000
    batch_size: 64
    learning_rate: 0.005

# Both are IResNet-50s, trained as in the IDnet paper. Add `gpus` here and to the deformer to use several.
recognizers:
  authentic: {train_on: photos}
  fresh: {train_on: fresh}
  # Its weights are for non-commercial use. docs/inputs.md lists other judges.
  judge: {weights: edgeface-s}

benchmarks:
  test: {path: data/faces_webface_112x112/lfw.bin}

evaluation:
  judges: [judge]

release:
  candidates: {formats: [recordio]}
