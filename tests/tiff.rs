//! Reading and writing TIFF files. The fixtures were written by tifffile.

use std::io::{Cursor, Read};
use std::path::Path;
use std::{assert_matches, fs};

use pgdl::error::{FileError, ImageError, TiffError};
use pgdl::io::Dtype::*;
use pgdl::io::{Dtype, Header, LengthUnit, Series, open, read};
use pgdl::{Grid, Image};
use tiff::decoder::{Decoder, DecodingResult};
use tiff::encoder::{TiffEncoder, colortype};
use tiff::tags::Tag;

use crate::common::files::*;

/// The file name, shape, axes and dtype of each fixture.
const FIXTURES: [(&str, &[usize], &str, Dtype); 14] = [
    ("lzw.tif", &[2, 18, 20], "ZYX", Uint16),
    ("tiled.tif", &[18, 20], "YX", Int16),
    ("float.tif", &[18, 20], "YX", Float32),
    ("zstd.tif", &[18, 20], "YX", Float64),
    ("packbits.tif", &[18, 20], "YX", Uint8),
    ("twelve.tif", &[18, 20], "YX", Uint16),
    ("planar.tif", &[3, 18, 20], "SYX", Uint8),
    ("alpha.tif", &[18, 20, 4], "YXS", Uint8),
    ("ramp.tif", &[18, 20], "YX", Uint8),
    ("four.tif", &[4, 6, 7], "ZYX", Uint8),
    ("pages.tif", &[5, 6, 7], "ZYX", Int64),
    ("imagej.tif", &[2, 3, 2, 6, 7], "TZCYX", Uint16),
    ("truncated.tif", &[5, 6, 7], "TYX", Uint8),
    ("ome.tif", &[2, 3, 6, 7], "CZYX", Uint16),
];

fn read_header(path: impl AsRef<Path>) -> Header {
    open(path, &Default::default()).unwrap().header().clone()
}

fn contains_bytes(file: &[u8], pattern: &[u8]) -> bool {
    file.windows(pattern.len()).any(|window| window == pattern)
}

/// Encodes an 8-bit page for each width and height in `page_sizes`, filled with its page index. The
/// first page has `description`.
fn encode_pages(description: &str, page_sizes: &[[u32; 2]]) -> Vec<u8> {
    encode_pages_with_tags(&[(Tag::ImageDescription, description)], page_sizes)
}

fn encode_pages_with_tags(first_page_tags: &[(Tag, &str)], page_sizes: &[[u32; 2]]) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    let mut encoder = TiffEncoder::new(&mut file).unwrap();
    for (index, &[width, height]) in page_sizes.iter().enumerate() {
        let mut page = encoder.new_image::<colortype::Gray8>(width, height).unwrap();
        for &(tag, text) in first_page_tags.iter().filter(|_| index == 0) {
            page.encoder().write_tag(tag, text).unwrap();
        }
        page.write_data(&vec![index as u8; (width * height) as usize]).unwrap();
    }
    file.into_inner()
}

/// Formats OME-XML with an image of two time points for each fragment in `tiff_data_by_image`.
fn format_ome_xml(tiff_data_by_image: &[&str]) -> String {
    let format_image = |tiff_data| {
        format!(
            r#"<Image><Pixels DimensionOrder="XYZCT" Type="uint8" SizeZ="1" SizeC="1" SizeT="2">{tiff_data}</Pixels></Image>"#
        )
    };
    let images: String = tiff_data_by_image.iter().map(format_image).collect();
    format!(r#"<OME UUID="this-file">{images}</OME>"#)
}

/// Asserts that `result` is a TIFF error in the file `expected_name`, and returns its cause.
#[track_caller]
fn expect_tiff_error(result: Result<Image, ImageError>, expected_name: &str) -> TiffError {
    match result.unwrap_err() {
        ImageError::File { path, cause: FileError::Tiff(cause) }
            if path.ends_with(expected_name) =>
        {
            cause
        }
        error => panic!("expected a TIFF error in {expected_name}, got {error:?}"),
    }
}

#[test]
fn every_fixture_decodes_and_converts_losslessly() {
    let directory = TestDirectory::new();
    for (name, shape, axes, dtype) in FIXTURES {
        convert_file(&resolve_image_fixture_path(name), &directory.resolve_path(name), None)
            .unwrap();
        for path in [resolve_image_fixture_path(name), directory.resolve_path(name)] {
            let header = read_header(&path);
            let actual = (header.shape(), &*header.axes().to_string(), header.dtype());
            assert_eq!(actual, (shape, axes, dtype), "{path:?}");
            assert_eq!(
                read_c_order_values(&path),
                build_fixture_pattern(shape.iter().product(), dtype),
                "{path:?}"
            );
        }
    }
}

#[test]
fn tiff_crate_decodes_written_file() {
    let image = Image::new(Grid::volume(3, 1, 2), build_ramp(6)).unwrap();
    let mut decoder = Decoder::new(Cursor::new(encode_image("a.tif", &image).unwrap())).unwrap();
    decoder.next_image().unwrap();
    let second_page = decoder.read_image().unwrap();
    assert_matches!(second_page, DecodingResult::F32(values) if values == [3.0, 4.0, 5.0]);
}

#[test]
fn round_trip_through_each_format_preserves_geometry() {
    for (name, expected_time_step) in [("imagej.tif", Some(0.5)), ("ome.tif", None)] {
        let source = read(resolve_image_fixture_path(name)).unwrap();
        for output_name in ["a.tif", "a.ome.tif", "a.nii"] {
            let copy = round_trip_image(output_name, &source);
            for image in [&source, &copy, &round_trip_image("b.tif", &copy)] {
                let geometry = image.header().geometry();
                assert_eq!(image.spacing(), [0.25, 0.5, 2.0]);
                assert_eq!(geometry.unit, Some(LengthUnit::Micrometer));
                if expected_time_step.is_some() {
                    assert_eq!(
                        geometry.time_step_seconds, expected_time_step,
                        "{name} {output_name}"
                    );
                }
                assert_eq!(image.grid(), source.grid());
                assert_eq!(image.frames().next(), source.frames().next());
            }
        }
    }
}

#[test]
#[cfg(target_endian = "little")]
fn write_preserves_labels_and_lookup_tables() {
    let reencode_fixture =
        |name| encode_image("a.tif", &read(resolve_image_fixture_path(name)).unwrap()).unwrap();
    let imagej_file = reencode_fixture("imagej.tif");
    assert!(contains_bytes(&imagej_file, b"k\0e\0p\0t\0"));
    assert!(contains_bytes(&imagej_file, &(0..=255).collect::<Vec<u8>>()));
    let ome_file = reencode_fixture("ome.tif");
    assert!(contains_bytes(&ome_file, b"DAPI"));
    assert!(contains_bytes(&ome_file, br#"Type="float""#));
    assert!(!contains_bytes(&ome_file, b"urn:uuid"));
}

#[test]
fn alpha_channel_is_excluded_from_frames_and_preserved_on_write() {
    let image = read(resolve_image_fixture_path("alpha.tif")).unwrap();
    assert_eq!((image.shape(), image.frames().len()), (vec![18, 20, 3], 3));
    let directory = TestDirectory::new();
    let black_image = image.with_samples(vec![0.0; image.samples().len()]).unwrap();
    for name in ["a.tif", "a.png"] {
        let path = directory.write_file(name, &encode_image(name, &black_image).unwrap());
        let actual = read_c_order_values(&path);
        let expected: Vec<_> = build_fixture_pattern(actual.len(), Uint8)
            .into_iter()
            .enumerate()
            .map(|(index, value)| if index % 4 == 3 { value } else { 0.0 })
            .collect();
        assert_eq!(actual, expected);
    }
}

#[test]
fn axes_are_assumed_only_for_stacks_without_axis_metadata() {
    let names_with_assumed_axes: Vec<_> = FIXTURES
        .iter()
        .map(|&(name, ..)| name)
        .filter(|name| read_header(resolve_image_fixture_path(name)).has_assumed_axes())
        .collect();
    assert_eq!(names_with_assumed_axes, ["lzw.tif", "planar.tif", "pages.tif"]);
    let time_series = open(resolve_image_fixture_path("pages.tif"), &build_read_options("TYX"))
        .unwrap()
        .read()
        .unwrap();
    assert_eq!(round_trip_image("a.tif", &time_series).frames().len(), 5);
}

#[test]
fn convert_preserves_imagej_calibration() {
    let file = encode_pages("ImageJ=1.54\ncf=0\nc0=-128.0\nc1=2.0\n", &[[2, 1], [2, 1]]);
    let directory = TestDirectory::new();
    let output_path = directory.resolve_path("b.tif");
    convert_file(&directory.write_file("a.tif", &file), &output_path, None).unwrap();
    assert_eq!(read_header(&output_path).dtype(), Uint8);
    assert_eq!(read(&output_path).unwrap().samples(), [-128.0, -128.0, -126.0, -126.0]);
}

#[test]
fn imagej_order_entry_selects_the_page_order() {
    let description = "ImageJ=1.54\nchannels=2\nslices=3\norder=zct\n";
    let image = decode_image("a.tif", &encode_pages(description, &[[1, 1]; 6])).unwrap();
    for image in [&image, &round_trip_image("b.tif", &image)] {
        assert_eq!(
            (image.shape(), image.samples()),
            (vec![3, 2, 1, 1], &[0.0, 1.0, 2.0, 3.0, 4.0, 5.0][..])
        );
    }
}

#[test]
fn ome_description_precedes_a_second_one_from_imagej() {
    let xml = format_ome_xml(&["<TiffData/>"]);
    let tags = [(Tag::ImageDescription, &*xml), (Tag::Make, "ImageJ=1.54\nslices=2\n")];
    let mut file = encode_pages_with_tags(&tags, &[[1, 1]; 2]);
    // The encoder writes no tag twice, so the number of `Make` is changed afterwards.
    let entry_start = file.windows(4).position(|bytes| bytes == [0x0f, 1, 2, 0]).unwrap();
    file[entry_start] = 0x0e;
    assert_eq!(decode_image("a.tif", &file).unwrap().header().axes().to_string(), "TYX");
}

#[test]
fn ome_modulo_axis_is_separate_and_survives_writing() {
    let modulo_elements = [
        r#"<ModuloAlongZ Start="0" End="90" Step="45"/>"#,
        "<ModuloAlongZ><Label>a</Label><Label>b</Label><Label>c</Label></ModuloAlongZ>",
    ];
    for element in modulo_elements {
        let xml = format_ome_xml(&["<TiffData/>"])
            .replace(r#"SizeZ="1" SizeC="1" SizeT="2""#, r#"SizeZ="6" SizeC="1" SizeT="1""#)
            .replace("</OME>", &format!("<StructuredAnnotations><XMLAnnotation>{element}</XMLAnnotation></StructuredAnnotations></OME>"));
        let image = decode_image("a.tif", &encode_pages(&xml, &[[1, 1]; 6])).unwrap();
        for image in [&image, &round_trip_image("b.ome.tif", &image)] {
            assert_eq!(image.header().axes().to_string(), "ZQYX");
            assert_eq!(image.samples(), [0.0, 3.0, 1.0, 4.0, 2.0, 5.0]);
        }
    }
}

#[test]
fn float_output_converts_display_range_and_drops_nonlinear_calibration() {
    let encode_as_float = |description: &str| {
        let image = decode_image("a.tif", &encode_pages(description, &[[2, 1]])).unwrap();
        encode_image("b.tif", &image.with_samples(vec![0.5; 2]).unwrap()).unwrap()
    };
    let linear =
        encode_as_float("ImageJ=1.54\ncf=0\nc0=-128.0\nc1=2.0\nvunit=HU\nmin=10\nmax=200\n");
    assert!(contains_bytes(&linear, b"min=-108\nmax=272\nvunit=HU\n"));
    let quadratic = encode_as_float("ImageJ=1.54\ncf=1\nc0=0\nc1=1\nc2=1\nvunit=OD\nloop=false\n");
    assert!(contains_bytes(&quadratic, b"images=1\nloop=false\n"));
}

#[test]
fn corrupt_deflate_strip_never_gives_other_values() {
    let values: Vec<u8> = (0..400u32).map(|index| (index * index / 7 % 23) as u8).collect();
    let mut file = Cursor::new(Vec::new());
    TiffEncoder::new(&mut file).unwrap().write_image::<colortype::Gray8>(20, 20, &values).unwrap();
    let (mut file, strip) = (file.into_inner(), compress_zlib(&values));
    // The strip replaces the uncompressed one, and the `Compression` tag becomes 8.
    let find_bytes = |file: &[u8], pattern: &[u8]| {
        file.windows(pattern.len()).position(|bytes| bytes == pattern).unwrap()
    };
    let [start, entry_start] =
        [&values[..], &[3, 1, 3, 0, 1, 0, 0, 0]].map(|pattern| find_bytes(&file, pattern));
    file[start..][..strip.len()].copy_from_slice(&strip);
    file[entry_start + 8] = 8;
    let expected = decode_image("a.tif", &file).unwrap();
    for index in start..start + strip.len() {
        let mut corrupt = file.clone();
        corrupt[index] ^= 1 << (index % 8);
        let result = decode_image("a.tif", &corrupt);
        assert!(result.is_err() || result.unwrap().samples() == expected.samples(), "byte {index}");
    }
}

fn compress_zlib(bytes: &[u8]) -> Vec<u8> {
    let mut compressed = Vec::new();
    flate2::read::ZlibEncoder::new(bytes, Default::default()).read_to_end(&mut compressed).unwrap();
    compressed
}

#[test]
fn multiple_images_are_listed_and_selectable() {
    let tiff_data_by_image =
        [r#"<TiffData PlaneCount="2"/>"#, r#"<TiffData IFD="3"/><TiffData IFD="2" FirstT="1"/>"#];
    let cases = [
        (encode_pages("", &[[2, 2], [2, 2], [1, 1], [1, 1]]), [2.0, 3.0]),
        (encode_pages(&format_ome_xml(&tiff_data_by_image), &[[1, 1]; 4]), [3.0, 2.0]),
    ];
    for (file, expected_samples) in cases {
        let directory = TestDirectory::new();
        let path = directory.write_file("a.tif", &file);
        assert_file_error(read(&path), "a.tif", "2 series");
        let series = Series::find_by_names(&path, &["2".into()]).unwrap();
        let image = series[0].open(&Default::default()).unwrap().read().unwrap();
        assert_eq!(round_trip_image("b.tif", &image).samples(), expected_samples);
    }
}

#[test]
fn read_rejects_ome_image_with_planes_in_another_file() {
    let tiff_data = r#"<TiffData IFD="0"><UUID>this-file</UUID></TiffData><TiffData IFD="0" FirstT="1"><UUID>other-file</UUID></TiffData>"#;
    let file = encode_pages(&format_ome_xml(&[tiff_data]), &[[1, 1]; 2]);
    let error = expect_tiff_error(decode_image("a.tif", &file), "a.tif");
    assert_matches!(error, TiffError::MissingOmePlanes);
}

#[test]
fn read_rejects_truncated_file() {
    for (name, ..) in FIXTURES {
        let file = fs::read(resolve_image_fixture_path(name)).unwrap();
        assert_file_error(decode_image(name, &file[..file.len() / 3]), name, "again");
    }
}

#[test]
fn stack_of_four_planes_is_not_read_as_rgba() {
    let image = read(resolve_image_fixture_path("four.tif")).unwrap();
    for image in [round_trip_image("a.tif", &image), round_trip_image("a.ome.tif", &image), image] {
        assert_eq!(image.samples(), build_fixture_pattern(4 * 6 * 7, Uint8));
    }
}

#[test]
fn arrays_in_one_file_are_separate_series() {
    let read_shape =
        |series: &Series| series.open(&Default::default()).unwrap().header().shape().to_vec();
    let series = Series::find_all(resolve_image_fixture_path("two.tif")).unwrap();
    assert_eq!(series.iter().map(read_shape).collect::<Vec<_>>(), [[2, 6, 7], [5, 6, 7]]);
}

#[test]
fn read_rejects_volumetric_pages() {
    let error = expect_tiff_error(read(resolve_image_fixture_path("volume.tif")), "volume.tif");
    assert_matches!(error, TiffError::VolumetricPage { .. });
}

/// Neither ImageJ nor OME supports `int64`, so the output has a shaped description.
#[test]
fn convert_to_int64_preserves_geometry() {
    let directory = TestDirectory::new();
    for name in ["imagej.tif", "ome.tif"] {
        let (input_path, output_path) =
            (resolve_image_fixture_path(name), directory.resolve_path(name));
        convert_file(&input_path, &output_path, Some(Int64)).unwrap();
        assert_eq!(read_header(output_path).geometry(), read_header(input_path).geometry());
    }
}

/// The `tiff` crate validates only the first page. An invalid value from a later page would be
/// copied to the output, which could then not be read.
#[test]
#[cfg(target_endian = "little")]
fn read_rejects_unknown_photometric_interpretation_on_later_page() {
    // Tag 262, type SHORT, count 1, and the low byte of the value.
    const PHOTOMETRIC_ENTRY: [u8; 9] = [6, 1, 3, 0, 1, 0, 0, 0, 1];
    let mut file = encode_pages("", &[[2, 2], [1, 1]]);
    let entry_offset = file.windows(9).rposition(|window| window == PHOTOMETRIC_ENTRY).unwrap();
    file[entry_offset + 8] = 77;
    let error = expect_tiff_error(decode_image("a.tif", &file), "a.tif");
    assert_matches!(error, TiffError::UnsupportedPhotometric { photometric: 77 });
}
