//! The OME-XML image description, which maps each plane of each image to a page.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use roxmltree::{Document, Node};

use super::page::{PageFormat, TiffPage};
use super::{PageStack, TiffFlavor};
use crate::io::axes::ImageAxis;
use crate::io::geometry::{Geometry, LengthUnit, parse_time_unit, sanitize_spacing};
use crate::io::header::AxisSource;
use crate::io::layout::ImageLayout;
use crate::io::samples::{Dtype, Endian, SampleEncoding};

const OUTER_AXES: [ImageAxis; 3] = [ImageAxis::Z, ImageAxis::Channel, ImageAxis::Time];
const SCHEMA_NAMESPACE: &str = "http://www.openmicroscopy.org/Schemas/OME/2016-06";

/// The source OME-XML, with the edits that reduce it to one image with sequential pages.
#[derive(Clone, Debug)]
pub struct OmeMetadata {
    xml: Arc<str>,
    /// Byte ranges of `xml` in ascending order, each with its replacement.
    edits: Vec<(Range<usize>, XmlEdit)>,
}

#[derive(Clone, Debug)]
enum XmlEdit {
    ReplaceWithText(String),
    /// Inserts the name of the output pixel type, which is known only on writing.
    ReplaceWithPixelType,
}

fn find_children<'a>(node: Node<'a, 'a>, tag_name: &'a str) -> impl Iterator<Item = Node<'a, 'a>> {
    node.children().filter(move |child| child.tag_name().name() == tag_name)
}

fn parse_usize_attribute(node: Node, name: &str) -> Option<usize> {
    node.attribute(name)?.trim().parse::<u32>().ok().map(|value| value as usize)
}

/// Builds a stack for each image whose planes are all in `pages`, the pages of the file at `path`.
/// Returns `None` if `description` is not OME-XML or lists no image.
pub fn parse_stacks(description: &str, pages: &[TiffPage], path: &Path) -> Option<Vec<PageStack>> {
    let document = Document::parse(description).ok()?;
    let root = Some(document.root_element()).filter(|root| root.tag_name().name() == "OME")?;
    let pixels_nodes: Vec<_> =
        find_children(root, "Image").flat_map(|image| find_children(image, "Pixels")).collect();
    let find_uuid_nodes = || root.descendants().filter(|node| node.tag_name().name() == "UUID");
    let first_uuid = find_uuid_nodes().next().and_then(|node| node.text());
    let is_single_file = find_uuid_nodes().all(|node| node.text() == first_uuid);
    let is_current_file = |uuid_node: Node| match root.attribute("UUID") {
        _ if is_single_file => true,
        Some(file_uuid) => uuid_node.text().map(str::trim) == Some(file_uuid),
        None => uuid_node.attribute("FileName").is_some_and(|name| path.ends_with(name)),
    };
    let xml = description.into();
    let stacks = pixels_nodes
        .iter()
        .filter_map(|&pixels_node| parse_stack(pixels_node, pages, &is_current_file, &xml));
    (!pixels_nodes.is_empty()).then(|| stacks.collect())
}

/// Builds the stack of one `Pixels` element. Returns `None` if the element is invalid or a plane is
/// not in `pages`. `is_current_file` tests whether a `UUID` element refers to this file.
fn parse_stack(
    pixels_node: Node,
    pages: &[TiffPage],
    is_current_file: &dyn Fn(Node) -> bool,
    xml: &Arc<str>,
) -> Option<PageStack> {
    let tiff_data_nodes: Vec<_> = find_children(pixels_node, "TiffData")
        .filter(|&node| find_children(node, "UUID").all(is_current_file))
        .collect();
    let format =
        pages.get(parse_usize_attribute(*tiff_data_nodes.first()?, "IFD").unwrap_or(0))?.format;
    // `DimensionOrder` lists the fastest axis first.
    let dimension_order = pixels_node.attribute("DimensionOrder")?;
    let mut outer_axes = OUTER_AXES;
    outer_axes.sort_by_key(|axis| dimension_order.find(axis.to_char()));
    let mut sizes = [0; 3];
    for (size, axis) in sizes.iter_mut().zip(outer_axes) {
        *size = parse_usize_attribute(pixels_node, &format!("Size{}", axis.to_char()))?;
        if axis == ImageAxis::Channel {
            *size = size.div_ceil(format.samples_per_pixel);
        }
    }
    let plane_count = sizes.iter().copied().try_fold(1, usize::checked_mul);
    let mut page_by_plane =
        vec![None; plane_count.filter(|plane_count| (1..=pages.len()).contains(plane_count))?];
    for node in tiff_data_nodes {
        let first_plane =
            outer_axes.iter().zip(sizes).rev().try_fold(0, |index, (axis, size)| {
                let coordinate =
                    parse_usize_attribute(node, &format!("First{}", axis.to_char())).unwrap_or(0);
                (coordinate < size).then(|| index * size + coordinate)
            })?;
        let first_page = parse_usize_attribute(node, "IFD");
        let mapped_plane_count = parse_usize_attribute(node, "PlaneCount")
            .or(parse_usize_attribute(node, "NumPlanes"))
            .or(first_page.map(|_| 1))
            .filter(|&plane_count| plane_count > 0)
            .unwrap_or(usize::MAX);
        page_by_plane[first_plane..]
            .iter_mut()
            .take(mapped_plane_count)
            .zip(first_page.unwrap_or(0)..)
            .for_each(|(entry, page_index)| *entry = Some(page_index));
    }
    let has_same_format =
        |&index: &usize| pages.get(index).is_some_and(|page| page.format == format);
    let page_indices = page_by_plane
        .into_iter()
        .map(|index| index.filter(has_same_format))
        .collect::<Option<_>>()?;
    // A Modulo annotation makes a further axis the faster part of a standard one.
    let split_axis = |(axis, size): (ImageAxis, usize)| {
        let inner_size = parse_modulo_size(pixels_node, axis)
            .filter(|&inner| size.is_multiple_of(inner))
            .unwrap_or(1);
        [(axis, size / inner_size), (ImageAxis::Other, inner_size)]
    };
    let outer_axes =
        outer_axes.into_iter().zip(sizes).rev().flat_map(split_axis).filter(|&(_, size)| size > 1);
    Some(PageStack {
        page_indices,
        layout: ImageLayout::from_axis_sizes(outer_axes.chain(format.list_axes())),
        axis_source: AxisSource::File,
        geometry: parse_geometry(pixels_node),
        encoding: SampleEncoding::from_dtype(format.dtype),
        flavor: TiffFlavor::Ome(OmeMetadata {
            xml: xml.clone(),
            edits: build_xml_edits(pixels_node)?,
        }),
    })
}

/// Parses the size of the Modulo axis along `axis`, from an annotation that the image refers to or that
/// no image does.
fn parse_modulo_size(pixels_node: Node, axis: ImageAxis) -> Option<usize> {
    let (root, tag_name) =
        (pixels_node.document().root_element(), format!("ModuloAlong{}", axis.to_char()));
    let mut annotations =
        find_children(root, "StructuredAnnotations").flat_map(|node| node.children());
    let is_applicable = |annotation: &Node| {
        let has_reference = |node: Node| {
            node.descendants().any(|node| {
                node.has_tag_name("AnnotationRef")
                    && node.attribute("ID") == annotation.attribute("ID")
            })
        };
        pixels_node.parent().is_some_and(has_reference)
            || !find_children(root, "Image").any(has_reference)
    };
    let node = annotations.find_map(|annotation| {
        annotation
            .descendants()
            .find(|node| node.has_tag_name(&*tag_name))
            .filter(|_| is_applicable(&annotation))
    })?;
    let parse_number = |name| node.attribute(name)?.trim().parse::<f64>().ok();
    match (parse_number("Start"), parse_number("End")) {
        (Some(start), Some(end)) => {
            Some(((end - start) / parse_number("Step").unwrap_or(1.0) + 1.001) as usize)
        }
        _ => Some(find_children(node, "Label").count()),
    }
}

fn parse_geometry(pixels_node: Node) -> Geometry {
    let parse_quantity = |name: &str, default_unit| {
        let value: f64 = pixels_node.attribute(name)?.trim().parse().ok()?;
        Some((value, pixels_node.attribute(&*format!("{name}Unit")).unwrap_or(default_unit)))
    };
    let voxel_sizes = ImageAxis::SPATIAL
        .map(|axis| parse_quantity(&format!("PhysicalSize{}", axis.to_char()), "µm"));
    let geometry = Geometry::from_voxel_sizes(
        voxel_sizes.map(|size| size.map(|(value, _)| value)),
        voxel_sizes.map(|size| size.and_then(|(_, unit)| LengthUnit::parse_with_scale(unit))),
    );
    let time_step_seconds = parse_quantity("TimeIncrement", "s")
        .and_then(|(value, unit)| sanitize_spacing(value * parse_time_unit(unit)?));
    Geometry { time_step_seconds, ..geometry }
}

/// Builds the edits that make the XML describe a new file with only the image of `pixels_node`.
fn build_xml_edits(pixels_node: Node) -> Option<Vec<(Range<usize>, XmlEdit)>> {
    let (image, root) = (pixels_node.parent()?, pixels_node.document().root_element());
    let build_deletion = |range| (range, XmlEdit::ReplaceWithText(String::new()));
    let images_start = find_children(root, "Image").next()?.range().start;
    let images_end = root.children().rfind(|node| node.tag_name() == image.tag_name())?.range().end;
    let mut edits = vec![
        build_deletion(images_start..image.range().start),
        build_deletion(image.range().end..images_end),
    ];
    let stale_attributes =
        [root.attribute_node("UUID"), pixels_node.attribute_node("SignificantBits")];
    edits.extend(
        stale_attributes.iter().flatten().map(|attribute| build_deletion(attribute.range())),
    );
    let type_attribute =
        pixels_node.attribute_node("Type").or(pixels_node.attribute_node("PixelType"))?;
    edits.push((type_attribute.range_value(), XmlEdit::ReplaceWithPixelType));
    if let Some(attribute) = pixels_node.attribute_node("BigEndian") {
        let is_big_endian = Endian::NATIVE == Endian::Big;
        edits.push((attribute.range_value(), XmlEdit::ReplaceWithText(is_big_endian.to_string())));
    }
    // One empty `TiffData` element maps all planes to sequential pages.
    let mut tiff_data_ranges = find_children(pixels_node, "TiffData").map(|node| node.range());
    let first_range = tiff_data_ranges.next()?;
    // Copying the start of the tag preserves any namespace prefix.
    let tag_start = pixels_node.document().input_text()[first_range.clone()]
        .split_inclusive("TiffData")
        .next()?;
    edits.push((first_range, XmlEdit::ReplaceWithText(format!("{tag_start}/>"))));
    edits.extend(tiff_data_ranges.map(build_deletion));
    edits.sort_by_key(|(range, _)| (range.start, range.end));
    Some(edits)
}

/// Returns the OME name of `dtype`, or `None` if OME does not support it.
fn format_pixel_type(dtype: Dtype) -> Option<String> {
    match dtype {
        Dtype::Float32 => Some("float".into()),
        Dtype::Float64 => Some("double".into()),
        Dtype::Float16 | Dtype::Int64 | Dtype::Uint64 => None,
        _ => Some(dtype.to_string()),
    }
}

/// Formats the OME-XML for pages of `format` arranged along `outer_axes`, slowest first. Edits the
/// XML of `source_metadata` if it is given. Returns `None` if OME does not support the dtype or
/// axes.
pub fn format_description(
    layout: &ImageLayout,
    outer_axes: &[ImageAxis],
    format: &PageFormat,
    geometry: &Geometry,
    source_metadata: Option<&OmeMetadata>,
) -> Option<String> {
    let pixel_type = format_pixel_type(format.dtype).filter(|_| {
        source_metadata.is_some() || outer_axes.iter().all(|axis| OUTER_AXES.contains(axis))
    })?;
    if let Some(OmeMetadata { xml, edits }) = source_metadata {
        let (mut edited_xml, mut offset) = (String::new(), 0);
        for (range, edit) in edits {
            edited_xml += &xml[offset..range.start];
            edited_xml += match edit {
                XmlEdit::ReplaceWithText(text) => text,
                XmlEdit::ReplaceWithPixelType => &pixel_type,
            };
            offset = range.end;
        }
        return Some(edited_xml + &xml[offset..]);
    }
    let singleton_axes = OUTER_AXES.iter().filter(|axis| !outer_axes.contains(axis));
    let outer_order: String =
        outer_axes.iter().rev().chain(singleton_axes).map(|axis| axis.to_char()).collect();
    let channel_count = layout.axis_size(ImageAxis::Channel);
    let samples_per_pixel = format.samples_per_pixel;
    let mut attributes = format!(r#"SizeC="{}""#, channel_count * samples_per_pixel);
    for axis in [ImageAxis::X, ImageAxis::Y, ImageAxis::Z, ImageAxis::Time] {
        attributes += &format!(r#" Size{}="{}""#, axis.to_char(), layout.axis_size(axis));
    }
    // A NIfTI affine without a unit is in millimetres.
    let unit = geometry.unit.or(geometry.voxel_to_world.and(Some(LengthUnit::Millimeter)));
    let unit = unit.map_or("pixel".into(), |unit| unit.to_string().replace('µ', "&#181;"));
    for (axis, voxel_size) in
        ImageAxis::SPATIAL.map(ImageAxis::to_char).into_iter().zip(geometry.voxel_size)
    {
        let format_size =
            |size| format!(r#" PhysicalSize{axis}="{size}" PhysicalSize{axis}Unit="{unit}""#);
        attributes.extend(voxel_size.map(format_size));
    }
    attributes
        .extend(geometry.time_step_seconds.map(|seconds| format!(r#" TimeIncrement="{seconds}""#)));
    let channel_elements: String = (0..channel_count)
        .map(|index| {
            format!(r#"<Channel ID="Channel:0:{index}" SamplesPerPixel="{samples_per_pixel}"/>"#)
        })
        .collect();
    Some(format!(
        r#"<?xml version="1.0" encoding="UTF-8"?><OME xmlns="{SCHEMA_NAMESPACE}"><Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XY{outer_order}" Type="{pixel_type}" {attributes}>{channel_elements}<TiffData/></Pixels></Image></OME>"#
    ))
}
