"""img2pose (Albiero et al., 2021): a Faster R-CNN that regresses a 6DoF pose from each proposal, instead of a box."""

from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator, RegionProposalNetwork, RPNHead
from torchvision.models.detection.transform import GeneralizedRCNNTransform
from torchvision.ops import MultiScaleRoIAlign, box_iou

FPN_CHANNELS = 256
ROI_SIZE = 7
HIDDEN_SIZE = 1024
MIN_SIDE, MAX_SIDE = 400, 1400


class Img2PoseNetwork(nn.Module):
    """img2pose for inference. The submodule names match the keys of the released checkpoints."""

    def __init__(self) -> None:
        super().__init__()
        self.transform = GeneralizedRCNNTransform(MIN_SIDE, MAX_SIDE, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        self.backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
        anchors = AnchorGenerator(tuple((16 << level,) for level in range(5)), ((0.5, 1.0, 2.0),) * 5)
        self.rpn = RegionProposalNetwork(
            anchors, RPNHead(FPN_CHANNELS, 3), fg_iou_thresh=0.5, bg_iou_thresh=0.3, batch_size_per_image=256,
            positive_fraction=0.5, pre_nms_top_n={"testing": 6000}, post_nms_top_n={"testing": 1000}, nms_thresh=0.4,
        )  # fmt: skip
        self.pool = MultiScaleRoIAlign(list("0123"), ROI_SIZE, sampling_ratio=2)
        pose_head = nn.Sequential(nn.Linear(HIDDEN_SIZE, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 12))
        self.roi_heads = nn.ModuleDict()
        self.roi_heads["box_head"] = TwoMLPHead(FPN_CHANNELS * ROI_SIZE**2, HIDDEN_SIZE)
        self.roi_heads["box_predictor"] = nn.ModuleDict({"dof_pred": pose_head})
        self.roi_heads["class_head"] = TwoMLPHead(FPN_CHANNELS * ROI_SIZE**2, HIDDEN_SIZE)
        self.roi_heads["class_predictor"] = nn.ModuleDict({"cls_score": nn.Linear(HIDDEN_SIZE, 2)})

    def forward(self, image: Tensor, face_box: Tensor, min_iou: float) -> tuple[Tensor, Tensor, tuple[int, int]]:
        """Estimate the pose of one face, from the most confident proposal that overlaps it.

        Args:
            image: RGB in [0, 1], of shape (3, H, W).
            face_box: (left, top, right, bottom) in the pixels of `image`.
            min_iou: The IoU with `face_box` that a proposal needs. If none reaches it, the highest IoU suffices.

        Returns:
            The proposal (4,) in the resized image, its standardised pose (6,), and that image's height and width.
        """
        images, _ = self.transform([image])
        features, size = self.backbone(images.tensors), images.image_sizes[0]
        (proposals,), _ = self.rpn(images, features)
        ious = box_iou(proposals, face_box[None] * size[0] / image.shape[1])[:, 0]
        proposals = proposals[ious >= ious.max().clamp(max=min_iou)]
        pooled, get_head = self.pool(features, [proposals], [size]), self.roi_heads.get_submodule
        best_index = get_head("class_predictor.cls_score")(get_head("class_head")(pooled)).diff(dim=1).argmax()
        # The first six outputs belong to the background class.
        pose = get_head("box_predictor.dof_pred")(get_head("box_head")(pooled[best_index][None]))[0, 6:]
        return proposals[best_index], pose, size
