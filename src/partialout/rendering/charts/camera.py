"""Selection of a 3-D camera position that shows a plane and the points on both of its sides."""

import numpy as np

from partialout.rendering.charts.description import AxisRange, Plane

_CAMERA_DISTANCE, _CAMERA_HEIGHT = 2.15, 0.55
# Large enough to show the plane's surface, and small enough that the plane hides no points.
_TARGET_ELEVATION_ANGLE = np.radians(14)
# Both horizontal axes are legible from these azimuths. From the first six, x increases rightward.
_CANDIDATE_AZIMUTHS = np.radians([-60, -45, -30, -120, -135, -150, 60, 45, 30, 120, 135, 150])
_REVERSED_AXIS_PENALTY = np.radians(8)  # The cost of a view in which x increases leftward.


def select_camera_position(plane: Plane, z_range: AxisRange) -> list[float]:
    """Return an (x, y, z) camera position slightly above `plane`.

    The scene is drawn as a cube whose height spans `z_range`. A fixed position would view some
    planes from below, where all points appear to lie under the plane.
    """
    height_changes = np.multiply(plane.slopes, [np.ptp(plane.x_range), np.ptp(plane.y_range)])
    normal = np.append(-height_changes, z_range[1] - z_range[0])
    horizontal_positions = _CAMERA_DISTANCE * np.array(
        [np.cos(_CANDIDATE_AZIMUTHS), np.sin(_CANDIDATE_AZIMUTHS)]
    )
    camera_positions = np.vstack(
        [horizontal_positions, np.full(len(_CANDIDATE_AZIMUTHS), _CAMERA_HEIGHT)]
    ).T
    elevation_angles = np.arcsin(
        camera_positions
        @ normal
        / np.linalg.norm(normal)
        / np.hypot(_CAMERA_DISTANCE, _CAMERA_HEIGHT)
    )
    costs = (
        np.abs(elevation_angles - _TARGET_ELEVATION_ANGLE)
        + np.pi * (elevation_angles <= 0)
        + _REVERSED_AXIS_PENALTY * (_CANDIDATE_AZIMUTHS > 0)
    )
    return list(map(float, camera_positions[costs.argmin()].round(3)))
