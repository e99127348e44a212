# The demo: the whole workflow on 30 identities of the ORL database, sized for two CPU cores.
# Your own study replaces this file: --configfile study.yaml. README.md here explains the keys.
seed: 0

datasets:
  orl: {path: "orl:train", licence: "free to use with credit to AT&T Laboratories Cambridge"}
  orl_unseen: {path: "orl:test"}
  sface: {generator: sface, method: per_class, images_per_identity: 10}
  idnet: {generator: idnet, method: per_class, images_per_identity: 10}
  # The study's own recognizer selects, so that dlib can clear. It was trained on these identities, so its
  # percentiles would be far too strict. Thirty identities also span too little for the default separation.
  fresh:
    generator: idnet
    method: new_identities
    identities: 64
    images_per_identity: 12
    min_images: 10
    spread: 1.3
    guide: orl_r18
    leakage: 0.8
    drift_percentile: 0
    separation: 0.9
  released: {gated: fresh}
  # SymFace. At 64 px the eye distance has to be relative, and the pitch from five landmarks is rough.
  # dlib, the only judge, guides the mates. So it cannot clear them or their base images, which stay on the private page.
  base: {generator: idnet, method: base, count: 1500, mix: gaussian, filter: {eye_distance: null, relative_eye_distance: 0.25, pitch: 30}}
  symface: {base: base, method: pca_fr, identities: 50, guide: dlib, step: 0.6, unit: std, threshold_percentile: 25, halvings: 1}
  yaw: &edit {base: base, method: interfacegan, identities: 50, extremes: 0.15, attribute: yaw, distances: [-4, 4]}
  light: {<<: *edit, attribute: illumination, distances: [-3, 3], filter: none}
  # The mouth's width is a noisy measure, so its direction is fitted on more images.
  # This small generator cannot widen a mouth that smiles already, so the edit takes the smile away.
  smile: {<<: *edit, attribute: smile, extremes: 0.3, distances: [-3.5]}

generators:
  sface: &small_generator
    train_on: orl
    resolution: 64
    latent_size: 16
    style_size: 64
    mapping_layers: 2
    mapping_rate: 0.3
    channel_base: 1024
    channel_max: 64
    activation_clamp: null
    # A CPU has time for a few hundred adversarial steps. From random weights, those give blotches.
    warm_start: {epochs: 100, learning_rate: 0.03}
    epochs: 18
    batch_size: 16
    learning_rate: 0.0005
    discriminator_lead: 48
    r1_gamma: 2
    ema_kimg: 1
    ema_rampup: 0.3
  idnet:
    <<: *small_generator
    id3: orl_r18
    identity: {margin_epochs: 2}

recognizers:
  dlib: {weights: dlib}
  orl_r18: &small_recognizer
    train_on: orl
    depth: 18
    width: 8
    input_size: 48
    embedding_size: 128
    epochs: 30
    learning_rate_steps: [20, 26]
    batch_size: 32
  sface_r18: {<<: *small_recognizer, train_on: sface}
  idnet_r18: {<<: *small_recognizer, train_on: idnet}
  # Its set is two and a half times as large, so these are as many steps as the others take.
  released_r18: {<<: *small_recognizer, train_on: released, epochs: 12, learning_rate_steps: [8, 10]}

benchmarks:
  orl_pairs: {path: "orl:test", pairs: "orl:pairs"}

evaluation:
  judges: [dlib]
  reference: orl

quality:
  algorithms:
    serfiq: {method: serfiq, recognizer: orl_r18}
    regressor: {method: faceqnet_style, train_on: orl, labeller: dlib, width: 8, input_size: 48, epochs: 6}
  datasets: [base, symface, yaw, light, smile]

privacy:
  # dlib misses matches that a strong judge finds, so the demo lets it flag 40% of non-mated images instead of 1%.
  percentile: 60
  unseen: orl_unseen

release:
  fresh: {formats: [recordio, verification, parquet]}
