# Runs every rule in a minute or two. The models are too small to learn anything useful.
datasets:
  real: {path: photos}
  unseen: {path: strangers}
  theirs: {path: theirs, derived_from: real}
  leaky: {path: leaky, derived_from: real}
  mystery: {path: strangers, synthetic: true}
  idnet: {generator: idnet, images_per_identity: 3, realign: false}
  fresh: {generator: idnet, method: new_identities, identities: 3, images_per_identity: 3, realign: false, drift_percentile: 0}
  clean: {gated: theirs}
  nothing: {gated: mystery}
generators:
  idnet:
    train_on: real
    id3: real_r18
    resolution: 16
    latent_size: 8
    style_size: 16
    channel_max: 8
    epochs: 1
    batch_size: 8
    warm_start: {epochs: 1}
recognizers:
  dlib: {weights: dlib}
  real_r18: &tiny {train_on: real, depth: 18, width: 2, input_size: 16, embedding_size: 8, epochs: 1, batch_size: 8}
  mixed_r18: {<<: *tiny, train_on: [clean, idnet]}
  starved_r18: {<<: *tiny, train_on: nothing}
benchmarks:
  pairs: {path: "orl:test", pairs: "orl:pairs"}
  learned: {path: photos, pairs: learned.csv}
evaluation: {judges: [dlib], bootstrap: 20}
privacy: {unseen: unseen}
release:
  theirs: {formats: [recordio, verification, parquet]}
  leaky:
