"""The terms of a verdict. Every interface prints these constants, and result files store them."""

# The audit's outcome for the set as a whole.
NO_SIGN, FOUND, INCONCLUSIVE = "no sign of real people", "real people found", "could not check"

# The gate's status, in increasing order of severity.
STATUSES = CLEARED, PARTLY_CLEARED, NOT_CHECKED, LEAKS = "cleared", "partly cleared", "not checked", "leaks"
STATUS_VERBS = {
    CLEARED: "is cleared",
    PARTLY_CLEARED: "is only partly cleared",
    NOT_CHECKED: "was not checked",
    LEAKS: "leaks",
}

# The values of `may_be_shared`. A set is `unchecked` if it passes only through privacy.allow_unchecked.
ANSWERS = YES, PARTLY, UNCHECKED, NO = "yes", "partly", "unchecked", "no"

# The reasons for withholding an image.
COPY = "a copy of a source picture"
POSSIBLE_COPY = "may be a copy of a source picture"
MATCH = "matches a source picture"
CENTROID_MATCH = "its identity's mean embedding matches a source picture"
PORTRAIT = "its identity resembles the source identity with the same label"
SAME_IDENTITY = "its identity is withheld"
RELATED_SET = "its identity is withheld in a set with the same identities"
NOT_UPRIGHT = "holds no upright face"
TOO_POOR = "too poor for a judge to recognise anybody"
EARLIER = "withheld before the source lost pictures"
WHOLE_SET = "the whole set is withheld"
