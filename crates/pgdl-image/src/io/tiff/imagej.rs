//! ImageJ hyperstack metadata: `key=value` lines in the image description, and two private tags.

use std::fmt::Write;

use tiff::tags::{Tag, Type};

use super::directory::{IfdReader, TiffField};
use super::page::{PHOTOMETRIC_RGB, PageFormat};
use super::resolution::TiffResolution;
use super::{PageStack, TiffFlavor};
use crate::error::file::FileResult;
use crate::io::axes::ImageAxis;
use crate::io::geometry::{Geometry, parse_time_unit, sanitize_spacing};
use crate::io::header::AxisSource;
use crate::io::layout::ImageLayout;
use crate::io::samples::{Dtype, Endian, SampleEncoding};

/// The outer axes with their description keys, slowest first. ImageJ supports only this order.
const HYPERSTACK_AXES: [(ImageAxis, &str); 3] =
    [(ImageAxis::Time, "frames"), (ImageAxis::Z, "slices"), (ImageAxis::Channel, "channels")];
/// The keys that are regenerated from the layout on writing.
const STRUCTURE_KEYS: [&str; 7] =
    ["ImageJ", "images", "frames", "slices", "channels", "hyperstack", "order"];
/// The calibration function (0 is linear), intercept and slope, which map stored to physical
/// values. ImageJ also uses them to store signed samples.
const CALIBRATION_KEYS: [&str; 3] = ["cf", "c0", "c1"];
const DISPLAY_KEYS: [&str; 2] = ["min", "max"];
const METADATA_BYTE_COUNTS_TAG: Tag = Tag::Unknown(50838);
const METADATA_TAG: Tag = Tag::Unknown(50839);

#[derive(Clone, Debug)]
pub struct ImageJMetadata {
    /// The description lines that are not regenerated on writing.
    description_lines: String,
    /// The `min` and `max` of the display, as physical values.
    display_range: Option<[f64; 2]>,
    binary_metadata: ImageJBinaryMetadata,
}

impl ImageJMetadata {
    /// Builds the two private fields for the binary metadata, or none if it is empty.
    pub fn build_fields(&self) -> impl Iterator<Item = TiffField> {
        let ImageJBinaryMetadata { byte_counts, bytes } = &self.binary_metadata;
        let fields = [
            TiffField::new(METADATA_BYTE_COUNTS_TAG, Type::LONG, byte_counts),
            TiffField::new(METADATA_TAG, Type::BYTE, bytes),
        ];
        fields.into_iter().filter(|_| !bytes.is_empty())
    }
}

/// Slice labels, lookup tables, display ranges and regions of interest, in native byte order.
#[derive(Clone, Debug, Default)]
pub struct ImageJBinaryMetadata {
    /// The length of each block in `bytes`.
    byte_counts: Vec<u32>,
    bytes: Vec<u8>,
}

impl ImageJBinaryMetadata {
    /// Reads the private tags of the current directory. Malformed metadata is discarded.
    pub fn from_ifd(ifd: &mut IfdReader) -> FileResult<Self> {
        let byte_counts = ifd
            .read_numbers(METADATA_BYTE_COUNTS_TAG)?
            .into_iter()
            .map(|byte_count| byte_count as u32)
            .collect();
        let metadata = Self { byte_counts, bytes: ifd.read_bytes(METADATA_TAG)? };
        Ok(metadata.into_native_endian(ifd.endian()).unwrap_or_default())
    }

    /// Converts every block from `endian` to native byte order, or returns `None` if one is
    /// missing. The first block is a header with the types and counts of the others. Text is
    /// UTF-16.
    fn into_native_endian(mut self, endian: Endian) -> Option<Self> {
        let (mut byte_counts, mut remaining) = (self.byte_counts.iter(), &mut self.bytes[..]);
        let mut take_block = || remaining.split_off_mut(..*byte_counts.next()? as usize);
        let header = take_block()?;
        endian.convert_to_native(4, header);
        for entry in header.get(4..)?.as_chunks::<8>().0 {
            let [block_type, block_count]: [u32; 2] = bytemuck::cast(*entry);
            let element_bytes = match &block_type.to_be_bytes() {
                b"info" | b"labl" | b"prop" => 2,
                b"rang" => 8,
                _ => 1,
            };
            for _ in 0..block_count {
                endian.convert_to_native(element_bytes, take_block()?);
            }
        }
        Some(self)
    }
}

/// Returns the value of `key`, or `None` if it is absent or `description` is not from ImageJ.
fn find_description_value<'a>(description: &'a str, key: &str) -> Option<&'a str> {
    let lines = description.starts_with("ImageJ=").then(|| description.lines());
    lines?.find_map(|line| line.strip_prefix(key)?.strip_prefix('=')).map(str::trim)
}

/// Returns what ImageJ adds to stored values of `dtype` before it applies the display range.
fn get_display_offset(dtype: Dtype) -> f64 {
    if dtype == Dtype::Int16 { 32768.0 } else { 0.0 }
}

pub fn parse_page_count(description: &str) -> Option<usize> {
    find_description_value(description, "images")?.parse().ok()
}

/// Builds the stack of `page_indices`, or returns `None` if `description` is not from ImageJ.
///
/// If the declared axis sizes do not match the page count, the pages form a Z axis. Programs that
/// crop a stack often leave the description unchanged.
pub fn parse_stack(
    description: &str,
    format: PageFormat,
    page_indices: &[usize],
    resolution: TiffResolution,
    binary_metadata: &ImageJBinaryMetadata,
) -> Option<PageStack> {
    let find_value = |key| find_description_value(description, key);
    find_value("ImageJ")?;
    let parse_number = |key| find_value(key).and_then(|text| text.parse::<f64>().ok());
    let mut outer_axes =
        HYPERSTACK_AXES.map(|(axis, key)| (axis, parse_number(key).unwrap_or(1.0) as usize));
    // tifffile can store ImageJ's channels as the planar samples of one page.
    let [_, _, (_, channel_count)] = &mut outer_axes;
    if format.is_planar && *channel_count == format.samples_per_pixel {
        *channel_count = 1;
    }
    let declared_page_count =
        outer_axes.iter().map(|&(_, size)| size).try_fold(1, usize::checked_mul);
    let mut axis_source = AxisSource::File;
    if declared_page_count != Some(page_indices.len()) {
        outer_axes = HYPERSTACK_AXES
            .map(|(axis, _)| (axis, if axis == ImageAxis::Z { page_indices.len() } else { 1 }));
        axis_source = AxisSource::Default;
    }
    let page_indices =
        sort_pages(page_indices, outer_axes, find_value("order").unwrap_or_default());
    let outer_axes = outer_axes.into_iter().filter(|&(_, size)| size > 1);

    let units = ["unit", "yunit", "zunit"].map(|key| find_value(key).or(find_value("unit")));
    // ImageJ omits a spacing of 1.
    let geometry = Some(resolution.to_geometry(units, parse_number("spacing").or(Some(1.0))))
        .filter(|geometry| geometry.unit.is_some() || geometry.voxel_size != [Some(1.0); 3])
        .unwrap_or_default();
    let seconds_per_unit = find_value("tunit").map_or(Some(1.0), parse_time_unit);
    let time_step_seconds = parse_number("finterval")
        .and_then(|interval| sanitize_spacing(interval * seconds_per_unit?));

    let mut encoding = SampleEncoding::from_dtype(format.dtype);
    if let [Some(0.0), Some(intercept), Some(slope)] = CALIBRATION_KEYS.map(parse_number)
        && slope.is_normal()
        && intercept.is_finite()
        && format.dtype.is_integer()
    {
        encoding = SampleEncoding { slope, intercept, ..encoding };
    }
    if let Some(function @ 1.0..) = parse_number("cf") {
        log::warn!("ImageJ's calibration function {function} is not linear, so it is not applied");
    }
    let display_range = parse_number("min").zip(parse_number("max")).map(|range| {
        <[f64; 2]>::from(range).map(|value| {
            encoding.slope * (value - get_display_offset(format.dtype)) + encoding.intercept
        })
    });
    let is_preserved = |line: &&str| {
        let key = line.split('=').next().unwrap_or_default();
        !(STRUCTURE_KEYS.contains(&key)
            || DISPLAY_KEYS.contains(&key)
            || encoding.is_scaled() && CALIBRATION_KEYS.contains(&key))
    };
    let description_lines =
        description.lines().filter(is_preserved).flat_map(|line| [line, "\n"]).collect();
    Some(PageStack {
        page_indices,
        layout: ImageLayout::from_axis_sizes(outer_axes.chain(format.list_axes())),
        axis_source,
        geometry: Geometry { time_step_seconds, ..geometry },
        encoding,
        flavor: TiffFlavor::ImageJ(ImageJMetadata {
            description_lines,
            display_range,
            binary_metadata: binary_metadata.clone(),
        }),
    })
}

/// Sorts `page_indices` into C order over `outer_axes`. `stored_order` lists the letters of those axes as
/// they are in the file, fastest first, as in Micro-Manager's `zct`.
fn sort_pages(
    page_indices: &[usize],
    outer_axes: [(ImageAxis, usize); 3],
    stored_order: &str,
) -> Vec<usize> {
    let stored_order = stored_order.to_ascii_uppercase();
    let [Some(t), Some(z), Some(c)] = outer_axes.map(|(axis, _)| stored_order.find(axis.to_char()))
    else {
        return page_indices.to_vec();
    };
    let strides = [t, z, c].map(|rank| {
        let faster_axes = outer_axes.iter().zip([t, z, c]).filter(|&(_, other)| other < rank);
        faster_axes.map(|((_, size), _)| size).product::<usize>()
    });
    let [_, (_, depth), (_, channel_count)] = outer_axes;
    let find_page = |index: usize| {
        let position =
            [index / channel_count / depth, index / channel_count % depth, index % channel_count];
        page_indices
            [position.iter().zip(strides).map(|(index, stride)| index * stride).sum::<usize>()]
    };
    (0..page_indices.len()).map(find_page).collect()
}

/// Returns true if ImageJ supports pages of `format` arranged along `outer_axes`, slowest first.
pub fn supports_layout(outer_axes: &[ImageAxis], format: &PageFormat) -> bool {
    let is_supported_pixel_type = match format.samples_per_pixel {
        1 => matches!(format.dtype, Dtype::Uint8 | Dtype::Uint16 | Dtype::Int16 | Dtype::Float32),
        3 => {
            format.photometric == PHOTOMETRIC_RGB
                && format.dtype == Dtype::Uint8
                && !format.is_planar
        }
        _ => false,
    };
    // `outer_axes` must be a subsequence of the hyperstack axes.
    let mut hyperstack_axes = HYPERSTACK_AXES.iter();
    is_supported_pixel_type
        && outer_axes.iter().all(|axis| hyperstack_axes.any(|(candidate, _)| candidate == axis))
}

/// Formats the image description. If `source_metadata` is given, its lines replace those that would
/// be derived from `geometry`.
pub fn format_description(
    layout: &ImageLayout,
    geometry: &Geometry,
    encoding: SampleEncoding,
    source_metadata: Option<&ImageJMetadata>,
) -> String {
    let axis_sizes = HYPERSTACK_AXES.map(|(axis, key)| (key, layout.axis_size(axis)));
    let mut description = String::from("ImageJ=1.11a\n");
    let mut append_line = |key: &str, value: &dyn std::fmt::Display| {
        writeln!(description, "{key}={value}").expect("writing to a `String` cannot fail");
    };
    append_line("images", &axis_sizes.iter().map(|(_, size)| size).product::<usize>());
    let nonsingleton_axes = axis_sizes.iter().filter(|(_, size)| *size > 1);
    nonsingleton_axes.clone().rev().for_each(|(key, size)| append_line(key, size));
    if nonsingleton_axes.count() > 1 {
        append_line("hyperstack", &true);
    }
    if encoding.is_scaled() {
        let values = [0.0, encoding.intercept, encoding.slope];
        CALIBRATION_KEYS.iter().zip(values).for_each(|(key, value)| append_line(key, &value));
    }
    if let Some(metadata) = source_metadata {
        for (key, value) in DISPLAY_KEYS.iter().zip(metadata.display_range.iter().flatten()) {
            append_line(
                key,
                &((value - encoding.intercept) / encoding.slope
                    + get_display_offset(encoding.dtype)),
            );
        }
        // ImageJ evaluates a calibration function only for integers, so floats lose its unit.
        let has_function = metadata.description_lines.lines().any(|line| line.starts_with("cf="));
        let is_valid = |line: &&str| {
            let key = line.split('=').next().unwrap_or_default();
            let is_coefficient = matches!(key.as_bytes(), [b'c', b'f' | b'0'..=b'9']);
            encoding.dtype.is_integer() || !(has_function && (is_coefficient || key == "vunit"))
        };
        description.extend(
            metadata.description_lines.lines().filter(is_valid).flat_map(|line| [line, "\n"]),
        );
        return description;
    }
    if layout.axis_size(ImageAxis::Channel) > 1 {
        append_line("mode", &"grayscale");
    }
    geometry.unit.inspect(|unit| append_line("unit", &unit.to_string().replace("µm", "micron")));
    geometry.voxel_size[2].inspect(|z_spacing| append_line("spacing", z_spacing));
    geometry.time_step_seconds.inspect(|seconds| append_line("finterval", seconds));
    description
}
