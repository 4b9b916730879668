import numpy as np
import pytest

from edgeexport.data.sd_map import GpsPose, RoadMap, rasterize
from edgeexport.errors import UserError

# At 60 degrees north, a ten-thousandth of a degree is 11.141 m northwards and 5.580 m eastwards.
TOWN = """<osm version="0.6">
<node id="1" lat="59.999" lon="10.0001"/><node id="2" lat="60.001" lon="10.0001"/>
<node id="3" lat="60.0001" lon="9.999"/><node id="4" lat="60.0001" lon="10.001"/>
<way id="1"><nd ref="1"/><nd ref="2"/><nd ref="99"/><tag k="highway" v="residential"/></way>
<way id="2"><nd ref="3"/><nd ref="4"/><tag k="highway" v="footway"/></way>
</osm>"""


@pytest.fixture
def town(tmp_path):
    pytest.importorskip("osmium")
    (tmp_path / "town.osm").write_text(TOWN)
    return tmp_path / "town.osm"


def middle(profile, extent):
    """Where a line lies across a raster's axis, in metres."""
    return np.average((np.arange(len(profile)) + 0.5) / len(profile) * extent - extent / 2, weights=profile)


def test_a_raster_keeps_a_line_finer_than_its_cells():
    (raster,) = rasterize([np.array([[-50, 4.1], [0, 4.1], [0, 4.1], [50, 4.1]])])
    assert raster.shape == (50, 100) and raster.dtype == np.float32 and raster.max() == 1
    assert middle(raster.sum(1), 30) == pytest.approx(4.1, abs=0.01)
    assert not rasterize([]).any()


def test_a_road_to_the_east_is_on_the_right_heading_north_and_ahead_heading_east(town):
    roads = RoadMap(town)
    assert middle(roads.raster(GpsPose(60, 10, 0))[0].sum(1), 30) == pytest.approx(-5.58, abs=0.01)
    assert middle(roads.raster(GpsPose(60, 10, 90))[0].sum(0), 60) == pytest.approx(5.58, abs=0.01)


def test_kinds_select_the_ways(town):
    (raster,) = RoadMap(town, ["footway"]).raster(GpsPose(60, 10, 0))
    assert middle(raster.sum(0), 60) == pytest.approx(11.141, abs=0.01)
    with pytest.raises(UserError, match="found none"):
        RoadMap(town, ["motorway"])


@pytest.mark.parametrize("heading", [0, 45])
def test_a_pose_off_the_map_is_an_error(town, heading):
    with pytest.raises(UserError, match=r"outside town\.osm"):
        RoadMap(town).raster(GpsPose(10, 60, heading))


def test_bad_input_is_named(town):
    with pytest.raises(UserError, match="Check their order"):
        GpsPose(-122.3, 37.8, 0)
    with pytest.raises(UserError, match="does not exist"):
        RoadMap(town.with_name("none.osm"))
    town.write_text(TOWN[:90])
    with pytest.raises(UserError, match="Cannot read"):
        RoadMap(town)
