# Each key lists a term and its other spellings. pages.py inserts the definition after the term's first use.

# Privacy
gate: The privacy check, which searches a set for real people and withholds what is suspect.
judge: A face recognizer that scores or searches the sets.
identity, identities: One person, real or synthetic, with their images.
release: A directory with only the images that passed the gate.
source: The real images that a set was made from.
copy, copies: An image with nearly the pixels of a real image.
likely match: An identity that is nearer to a real person than chance explains in a set of this size.
possible match: An identity that is near enough to be withheld, as some unrelated identities are too.
cleared: A judge with no part in making the set searched it, and under 1% of what passed is estimated to be real people.
partly cleared: The set holds real people or could not be checked whole, and only what passed is cleared.
leaks: The set holds real people, and too many may have been missed.
not checked: The study had no means to decide this.
authentic: Of real people.
flagged: Matched to a real image, and so withheld.
threshold: The score from which two faces count as a match.
power: The share of the source's identities that the judge finds in images of the set's quality. It is a lower 95% bound.
centroid: The mean of an identity's embeddings.
embedding: The numbers by which a recognizer describes a face. A face can be rebuilt from them.
Scaled Overlap: The chance that a synthetic face is nearer to the real images than a real face is to those of other identities. Unrelated identities from the source's population give 50%.
guide: The recognizer that chose or steered a set's images. It cannot clear that set.
candidate: An identity that the generator drew, before the guide kept or refused it.
parent: One of the training identities from which a new identity is mixed.
morph: A blend of real faces that still passes for those people.

# Comparisons
seed: The number that decides all random draws. Another seed is another try with the same settings.
points: Percentage points.
95% interval: The range that the true value very likely lies in.
baseline: The recognizer that the others are measured against.
reference: The authentic set that the others are measured against.
fold: One part of a benchmark's pairs, judged at the threshold that suits the other parts best.
mated, genuine: Of two images of one identity. Such pairs are also called genuine.
non-mated, impostor: Of two images of different identities. Such pairs are also called impostors.
probe: The image that is compared with a known one.
cosine similarity: A judge's score for two faces, from -1 to 1. Higher is more alike.
EER: Equal error rate, at the threshold where false matches and false non-matches are equally frequent. Lower is better.
FMR: False match rate, the share of non-mated pairs that match.
FNMR: False non-match rate, the share of mated pairs that do not match.
FMR100: The lowest FNMR with an FMR under 1 in 100.
FMR1000: The lowest FNMR with an FMR under 1 in 1,000.
DET: Detection error trade-off, the FNMR against the FMR at every threshold. Nearer to the lower left is better.
ICV: Intra-class variance, how much the embeddings of one identity differ.
KID: Kernel Inception distance, how far a set is from the real images, here in another network's features than Inception's. Real images score about 0.
precision: The share of a set's images that lie among the real images.
recall: The share of the real images that lie among a set's images, and so how much of their variety it covers.
variation: How much the pixels of one identity's images differ, as a share of what is usual for a real identity.
collapsed: With under a tenth of a real identity's variation.

# Test sets
base image: The first image of a synthetic identity in a test set.
mate: A further image of that identity, made by changing the base image.
walk: The steps by which a base image is changed into a mate.
filter: The limits on pose, light, size and age that an image has to keep.
luminance: How bright the face is.
uniformity: How alike the light on the two cheeks is.
illumination: How much darker or lighter one half of the face is than the whole.
relative eye distance: The distance between the eyes, as a share of the image's width.
SER-FIQ: Stochastic embedding robustness for face image quality. An image is good if its embedding hardly moves when random parts of the recognizer are switched off.
FaceQnet, FaceQnet-style: A network that predicts how well an image will match its identity's best one.
EDC: Error versus discard characteristic, the FNMR that remains as the pairs of lowest quality are discarded.
pAUC: Partial area under the EDC curve. Lower is better.
KL: Kullback-Leibler divergence, how much two distributions differ, in nats (units of the natural logarithm). It is 0 for equal ones.

# Methods
IDnet: The method and paper of Kolf et al. (2023), in which a recognizer teaches a generator to keep identities apart.
SFace: The same generator without that recognizer.
SymFace: The method and paper that make test sets of mates from base images.
ID-3: The recognizer that is the third player in IDnet's training.
BNS: Batch normalisation statistics. IDnet's loss of that name keeps a recognizer's inner statistics on synthetic faces near those on real ones.
first draw: A generator's first try at an image, before any that is drawn again.
discriminator: The network that learns to tell the generator's images from real ones.
ADA: Adaptive discriminator augmentation. It distorts a share p of the discriminator's images, and raises p when that network starts to overfit.
R1: A penalty on the discriminator's gradient at real images, which steadies the training.
warm start: A first stage in which the generator learns to reconstruct the real images.
adversarial game, two-player game, three-player game: The training of a generator against a discriminator, in IDnet with a recognizer as well.
decoder: A generator that draws a face from a recognizer's embedding.
deformer: A decoder that also warps and relights the faces it draws.
CosFace, ArcFace, AdaFace: Losses that train a recognizer to keep a margin between identities.
LFW: Labeled Faces in the Wild, a benchmark of 6,000 pairs.
CASIA-WebFace: A training set of half a million images of real people, from the Chinese Academy of Sciences' Institute of Automation.
