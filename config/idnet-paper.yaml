# The IDnet paper (Kolf et al., 2023): from CASIA-WebFace to its Tables 1 to 3 and Figures 2 to 4.
# It trains 3 generators and 12 recognizers at the paper's size, which takes GPU days; see `synthfaces plan`.
# docs/idnet.md says where the files come from. Every setting that is not given is the paper's.
datasets:
  casia: {path: data/faces_webface_112x112, licence: non-commercial research}
  # Table 1 compares the sets of 10 images per identity.
  sface_10: {generator: sface, images_per_identity: 10}
  sface_20: {generator: sface, images_per_identity: 20}
  sface_40: {generator: sface, images_per_identity: 40}
  sface_60: {generator: sface, images_per_identity: 60}
  idnet_10: {generator: idnet, images_per_identity: 10}
  idnet_20: {generator: idnet, images_per_identity: 20}
  idnet_40: {generator: idnet, images_per_identity: 40}
  idnet_50: {generator: idnet, images_per_identity: 50}
  idnet_60: {generator: idnet, images_per_identity: 60}
  no_bns_10: {generator: no_bns, images_per_identity: 10}
  no_bns_50: {generator: no_bns, images_per_identity: 50}

generators:
  sface: {train_on: casia}
  idnet: {train_on: casia, id3: casia_r50}
  no_bns: {train_on: casia, id3: casia_r50, identity: {bns_weight: 0}}

recognizers:
  elasticface: {weights: models/295672backbone.pth, licence: CC BY-NC-SA 4.0}
  curricularface: {weights: models/CurricularFace_Backbone.pth, licence: MIT}
  # Table 3. The authentic baseline is also the third player.
  casia_r50: {train_on: casia}
  sface_10_r50: {train_on: sface_10}
  sface_20_r50: {train_on: sface_20}
  sface_40_r50: {train_on: sface_40}
  sface_60_r50: {train_on: sface_60}
  idnet_10_r50: {train_on: idnet_10}
  idnet_20_r50: {train_on: idnet_20}
  idnet_40_r50: {train_on: idnet_40}
  idnet_50_r50: {train_on: idnet_50}
  idnet_60_r50: {train_on: idnet_60}
  # Table 2 trains without augmentation.
  idnet_50_plain: {train_on: idnet_50, augment_operations: 0}
  no_bns_50_plain: {train_on: no_bns_50, augment_operations: 0}

benchmarks:
  lfw: {path: data/faces_webface_112x112/lfw.bin}
  agedb_30: {path: data/faces_webface_112x112/agedb_30.bin}
  cfp_fp: {path: data/faces_webface_112x112/cfp_fp.bin}
  calfw: {path: data/faces_webface_112x112/calfw.bin}
  cplfw: {path: data/faces_webface_112x112/cplfw.bin}

evaluation:
  judges: [elasticface, curricularface]
  reference: casia
