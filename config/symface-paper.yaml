# The SymFace paper (Grimmer et al., 2021): base images from FFHQ's StyleGAN, four mated sets, and FRGC beside them.
# You supply the reference images, LFW and img2pose; the other models are downloaded. The 1024 px images take terabytes.
datasets:
  frgc: {path: data/frgc, filter: default}
  base: {generator: ffhq, method: base, count: 50000, truncation: 0.75, filter: default}
  symface: {base: base, method: pca_fr, guide: arcface, components: [1, 2], step: 0.2, threshold: 0.8}
  # The paper gives no edit distances. These sets have one mate to either side of each base image.
  yaw: {base: base, method: interfacegan, attribute: yaw}
  illumination: {base: base, method: interfacegan, attribute: illumination}
  smile: {base: base, method: interfacegan, attribute: smile}

generators:
  # To search these sets for FFHQ's identities, import it and add `trained_on` here. It has no labels, so they stay
  # not checked; privacy.allow_unchecked then shows and releases what was not flagged.
  ffhq: {weights: stylegan-ffhq}

recognizers:
  arcface: {weights: facexlib-arcface}
  # Trained on VGGFace2, like the paper's model for comparison scores, but another network.
  vggface2: {weights: facenet-vggface2}

benchmarks:
  lfw: {path: data/lfw.bin}

evaluation:
  judges: [vggface2, arcface]
  reference: frgc

quality:
  # From the Model Zoo of github.com/vitoralbiero/img2pose, with its two .npy files. facexlib-hopenet downloads by itself.
  pose: {weights: models/img2pose_v1.pth, licence: CC BY-NC 4.0}
  age: c3ae
  algorithms:
    serfiq: {method: serfiq, recognizer: arcface}
    faceqnet: {method: faceqnet, weights: faceqnet-v1}
