"""Fewer triangles for the fast render mode: a robot has far more than a frame has pixels."""

from typing import Any

import numpy as np

from allweather.media.frames import Size

MIN_FACES = 200


def decimate(model: Any, cell: float) -> None:
    """Merges the vertices of each large mesh that share a cube of side `cell`, in place.

    This is vertex clustering (Rossignac and Borrel 1993). Faces keep their normals and texture
    coordinates. The model is then fit only for drawing.
    """
    for mesh in np.flatnonzero(model.mesh_facenum >= MIN_FACES):
        vertices = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
        faces = slice(model.mesh_faceadr[mesh], model.mesh_faceadr[mesh] + model.mesh_facenum[mesh])
        cubes = np.floor(vertices / cell).astype(np.int64)
        _, cluster = np.unique(cubes @ (2**40, 2**20, 1), return_inverse=True)  # quicker than rows
        sums = np.stack([np.bincount(cluster, axis) for axis in vertices.T], 1)
        vertices[:] = (sums / np.bincount(cluster)[:, None])[cluster]

        corners = cluster[model.mesh_face[faces]]
        kept = np.flatnonzero((corners != np.roll(corners, 1, 1)).all(1))
        for table in (model.mesh_face, model.mesh_facenormal, model.mesh_facetexcoord):
            table[faces][: len(kept)] = table[faces][kept]
        model.mesh_facenum[mesh] = len(kept)


def out_of_view(model: Any, data: Any, camera: int, size: Size) -> np.ndarray:
    """Returns (geoms,) bool: those whose bounding spheres lie wholly beside a camera's view."""
    seen = (data.geom_xpos - data.cam_xpos[camera]) @ data.cam_xmat[camera].reshape(3, 3)
    slopes = np.tan(np.radians(model.cam_fovy[camera]) / 2) * np.array([size[1] / size[0], 1])
    beyond = (np.abs(seen[:, :2]) + slopes * seen[:, 2:]) / np.hypot(1, slopes)  # it looks down −z
    return (beyond.max(1) > model.geom_rbound) & (model.geom_rbound > 0)  # a plane has no bound
