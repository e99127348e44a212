# Training sets that are made from the same real faces, under one recognizer recipe and three seeds.
# docs/results.md has the results. The lfw: paths download the public archive and split it; put any
# directory of identities, and any test images with their pairs, in their place.
repeats: 3

datasets:
  lfw: {path: "lfw:train", licence: research use}
  more: {path: "lfw:more", licence: research use}
  # The generators learn from aligned crops, so their samples need no second alignment.
  sface: &per_class {generator: sface, images_per_identity: 21, realign: false, size: 64}
  idnet: {<<: *per_class, generator: idnet}
  candidates: {generator: deformer, method: new_identities, recipe: small, guide: authentic}
  fresh: {gated: candidates}
  # The gate cannot clear this set, since dlib's training images are not available. It is used whole, like the GANs'.
  helped: {generator: helped, method: new_identities, recipe: small, guide: authentic}

generators:
  # Both GANs have the deformer's resolution, and with their warm start about its training time.
  sface: &gan
    train_on: lfw
    resolution: 64
    latent_size: 32
    style_size: 128
    mapping_layers: 2
    mapping_rate: 0.3
    channel_base: 1024
    channel_max: 64
    activation_clamp: null
    warm_start: {epochs: 7, learning_rate: 0.03}
    epochs: 4
    batch_size: 16
    learning_rate: 0.001
    discriminator_lead: 48
    r1_gamma: 2
    ema_kimg: 1
    ema_rampup: 0.3
  idnet: {<<: *gan, id3: authentic, identity: {margin_epochs: 0.5}}
  deformer: {method: deformer, train_on: lfw, conditioned_on: authentic}
  # As most papers do it: a pretrained recognizer gives the identities, and there are further images.
  helped: {method: deformer, train_on: [lfw, more], conditioned_on: dlib, features_from: authentic}

recognizers:
  authentic: {recipe: small, train_on: lfw}
  sface: {recipe: small, train_on: sface}
  idnet: {recipe: small, train_on: idnet}
  fresh: {recipe: small, train_on: fresh}
  fresh_and_authentic: {recipe: small, train_on: [fresh, lfw], equal_shares: true}
  helped: {recipe: small, train_on: helped}
  authentic_and_more: {recipe: small, train_on: [lfw, more]}
  dlib: {weights: dlib}
  edgeface: {weights: edgeface-s}

benchmarks:
  lfw: {path: "lfw:test", pairs: "lfw:pairs"}

evaluation:
  reference: lfw
  judges: [dlib]
  features: timm/resnet18.a1_in1k
  realism_images: 500
  bootstrap: 100

privacy:
  judges: [edgeface]
