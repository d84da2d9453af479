import facenet_pytorch

from tests.census.development._support import images
from tests.census.specimen import Torch, specimen


@specimen
def inception_resnet():
    return Torch(facenet_pytorch.InceptionResnetV1(classify=True, num_classes=100), images(80))


@specimen
def proposals():
    return Torch(facenet_pytorch.PNet(pretrained=False), images(48))


@specimen
def boxes_and_landmarks():
    return Torch(facenet_pytorch.ONet(pretrained=False), images(48))
