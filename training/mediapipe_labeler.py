"""Label images with MediaPipe: python mediapipe_labeler.py OUTPUT.npz < one path on each line.

It runs in the environment of requirements.txt, so it imports nothing from facewarp. The output has one array for each
image: a (478, 3) face mesh in pixels, which is NaN without a face.
"""

import sys

import numpy as np
from mediapipe import solutions
from PIL import Image, ImageOps

_MESH_POINT_COUNT = 478


def main() -> None:
    """Run the command."""
    (output_path,) = sys.argv[1:]
    model = solutions.face_mesh.FaceMesh(static_image_mode=True, refine_landmarks=True, min_detection_confidence=0.3)
    arrays = []
    for path in sys.stdin.read().splitlines():
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        result = model.process(np.asarray(image))
        if result.multi_face_landmarks:
            points = np.array([(point.x, point.y, point.z) for point in result.multi_face_landmarks[0].landmark])
            arrays.append((points * (image.width, image.height, image.width) - (0.5, 0.5, 0)).astype(np.float32))
        else:
            arrays.append(np.full((_MESH_POINT_COUNT, 3), np.nan, np.float32))
    np.savez(output_path, *arrays)


if __name__ == "__main__":
    main()
