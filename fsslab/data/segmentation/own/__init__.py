"""People's own segmentation data: folders of masks, COCO files and LabelMe files."""

from fsslab.data.segmentation.own.dataset import ANNOTATION_FORMATS, OwnData

__all__ = ["ANNOTATION_FORMATS", "OwnData"]
