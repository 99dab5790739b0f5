//! Groups the pages of a file into images, and decodes them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use rayon::prelude::*;
use tiff::tags::Tag;

use super::directory::{IfdReader, MAX_PAGES, TiffField};
use super::page::{PageFormat, TiffPage};
use super::resolution::TiffResolution;
use super::{PageStack, TiffMetadata, imagej, ome, shaped};
use crate::error::TiffError;
use crate::error::file::{FileError, FileResult};
use crate::io::ReadOptions;
use crate::io::axes::ImageAxis;
use crate::io::header::{Header, SourceFormat};
use crate::io::history::History;
use crate::io::input::InputFile;
use crate::io::layout::{AxisOrder, ImageLayout, build_c_order};
use crate::io::series::SeriesEntry;
use crate::io::source::{OpenedImage, SampleDecoder};

/// The tags of the first page that remain valid after processing, and are copied to the output.
const PRESERVED_TAGS: [Tag; 15] = [
    Tag::XResolution,
    Tag::YResolution,
    Tag::ResolutionUnit,
    Tag::Orientation,
    Tag::ColorMap,
    Tag::Make,
    Tag::Model,
    Tag::DateTime,
    Tag::Artist,
    Tag::Copyright,
    Tag::IccProfile,
    Tag::Unknown(269), // DocumentName
    Tag::Unknown(286), // XPosition
    Tag::Unknown(287), // YPosition
    Tag::Unknown(700), // XMP
];

struct TiffReader {
    input: InputFile,
    pages: Vec<TiffPage>,
    history: History,
    preserved_fields: Vec<TiffField>,
    resolution: TiffResolution,
    imagej_metadata: imagej::ImageJBinaryMetadata,
}

/// Lists the images in the file at `path`, named by their 1-based index.
pub(crate) fn list_tiff_series(path: &Path) -> FileResult<Vec<SeriesEntry>> {
    let reader = Arc::new(TiffReader::from_path(path)?);
    let stacks = match ome::parse_stacks(&reader.pages[0].description, &reader.pages, path) {
        Some(stacks) if stacks.is_empty() => {
            return Ok(vec![build_incomplete_ome_entry(reader, path)]);
        }
        Some(stacks) => stacks,
        None => reader.build_non_ome_stacks(),
    };
    let entries = stacks.into_iter().enumerate().map(|(index, stack)| {
        let reader = reader.clone();
        SeriesEntry {
            name: (index + 1).to_string(),
            summary: format!("{:?}, {}", stack.layout.shape(), stack.encoding.dtype),
            files: vec![path.to_owned()],
            opener: Box::new(move |_: &ReadOptions| reader.open_stack(stack.clone())),
        }
    });
    Ok(entries.collect())
}

/// Builds the entry for an OME-TIFF file that contains no complete image. It opens only with the
/// `axes` option, and then ignores the OME-XML.
fn build_incomplete_ome_entry(reader: Arc<TiffReader>, path: &Path) -> SeriesEntry {
    SeriesEntry {
        name: "1".into(),
        summary: "an incomplete OME image".into(),
        files: vec![path.to_owned()],
        opener: Box::new(move |options: &ReadOptions| match options.axes {
            Some(_) => reader.open_stack(reader.build_non_ome_stacks().swap_remove(0)),
            None => Err(TiffError::MissingOmePlanes.into()),
        }),
    }
}

impl TiffReader {
    fn from_path(path: &Path) -> FileResult<Self> {
        let input = InputFile::open(path)?;
        let mut ifd = IfdReader::from_input(&input)?;
        let history = History::parse(&ifd.read_bytes(Tag::Software)?).unwrap_or_default();
        let mut preserved_fields = Vec::new();
        for tag in PRESERVED_TAGS.map(|tag| Tag::from_u16_exhaustive(tag.to_u16())) {
            preserved_fields.extend(ifd.read_field(tag)?);
        }
        let resolution = TiffResolution::from_ifd(&mut ifd)?;
        let imagej_metadata = imagej::ImageJBinaryMetadata::from_ifd(&mut ifd)?;
        let has_subdirectories = !ifd.read_bytes(Tag::SubIfd)?.is_empty();
        let pages = read_pages(&mut ifd, &input)?;
        if has_subdirectories || pages.iter().any(|page| page.is_auxiliary != pages[0].is_auxiliary)
        {
            log::info!(
                "{}: only the full resolution is read, without pyramid levels or thumbnails",
                path.display()
            );
        }
        Ok(Self { input, pages, history, preserved_fields, resolution, imagej_metadata })
    }

    /// Builds one stack for each multi-page tifffile array, and one for each page format among the
    /// remaining pages. Auxiliary pages are skipped unless the file has no others.
    fn build_non_ome_stacks(&self) -> Vec<PageStack> {
        let has_primary_page = self.pages.iter().any(|page| !page.is_auxiliary);
        let (mut groups, mut array_range) = (HashMap::<_, Vec<usize>>::new(), 0..0);
        for (index, page) in self.pages.iter().enumerate() {
            if let Some((page_count @ 2.., _)) = shaped::parse_page_count(page) {
                array_range = index..index + page_count;
            }
            if !page.is_auxiliary || !has_primary_page {
                let array_start = array_range.contains(&index).then_some(array_range.start);
                groups.entry((page.format, array_start)).or_default().push(index);
            }
        }
        let mut groups: Vec<_> = groups.into_values().collect();
        groups.sort();
        let build_stack = |page_indices: Vec<usize>| {
            let &TiffPage { format, ref description, .. } = &self.pages[page_indices[0]];
            let Self { resolution, ref imagej_metadata, .. } = *self;
            imagej::parse_stack(description, format, &page_indices, resolution, imagej_metadata)
                .unwrap_or_else(|| {
                    shaped::parse_stack(description, format, page_indices, resolution)
                })
        };
        groups.into_iter().map(build_stack).collect()
    }

    fn open_stack(self: &Arc<Self>, stack: PageStack) -> FileResult<OpenedImage> {
        let PageStack { page_indices, layout, axis_source, geometry, encoding, flavor } = stack;
        page_indices
            .iter()
            .try_for_each(|&index| self.pages[index].validate_chunk_bounds(&self.input))?;
        let page_format = self.pages[page_indices[0]].format;
        // tifffile stores any array with four planes or columns as RGBA, regardless of its axes.
        let has_alpha = page_format.alpha_type != 0
            && !page_format.is_planar
            && layout.axes().last() == Some(&ImageAxis::Sample);
        let metadata =
            TiffMetadata { flavor, page_format, preserved_fields: self.preserved_fields.clone() };
        let header = Header {
            axis_source,
            geometry,
            has_alpha,
            history: self.history.clone(),
            ..Header::new(layout, encoding, SourceFormat::Tiff(Arc::new(metadata)))
        };
        let decoder = TiffPageDecoder { reader: self.clone(), page_format, page_indices };
        Ok(OpenedImage { header, decoder: Box::new(decoder) })
    }
}

/// Reads the metadata of every page. The pages of a contiguous ImageJ or truncated tifffile stack
/// are derived from the first one.
fn read_pages(ifd: &mut IfdReader, input: &InputFile) -> FileResult<Vec<TiffPage>> {
    let mut pages = vec![TiffPage::from_ifd(ifd)?];
    let descriptions = ifd.read_first_descriptions(input)?;
    if let Some(xml) = descriptions.into_iter().find(|text| text.trim_end().ends_with("OME>")) {
        pages[0].description = xml;
    }
    let page_bytes = pages[0].format.byte_count() as u64;
    let imagej_page_count = imagej::parse_page_count(&pages[0].description);
    let truncated_page_count = shaped::parse_page_count(&pages[0])
        .and_then(|(page_count, is_truncated)| is_truncated.then_some(page_count));
    if ifd.read_next_directory()? {
        pages.push(TiffPage::from_ifd(ifd)?);
    }
    // ImageJ stores samples contiguously, and above 4 GiB writes only the first page's directory.
    if let Some(page_count @ 2..=MAX_PAGES) = imagej_page_count.or(truncated_page_count)
        && let Some(start_offset) = pages[0].find_contiguous_offset()
        && pages.get(1).is_none_or(|second_page| {
            imagej_page_count.is_some()
                && second_page.find_contiguous_offset() == Some(start_offset + page_bytes)
        })
        && input.validate_byte_range(start_offset, 2 * page_bytes).is_ok()
    {
        let stack_bytes = page_bytes.checked_mul(page_count as u64).ok_or(FileError::Truncated)?;
        input.validate_byte_range(start_offset, stack_bytes)?;
        return Ok((0..page_count)
            .map(|page_index| pages[0].derive_contiguous_page(start_offset, page_index))
            .collect());
    }
    while pages.len() > 1 && ifd.read_next_directory()? {
        pages.push(TiffPage::from_ifd(ifd)?);
    }
    Ok(pages)
}

struct TiffPageDecoder {
    reader: Arc<TiffReader>,
    page_format: PageFormat,
    /// After `negotiate_order`, the pages that remain to be decoded, in reverse order.
    page_indices: Vec<usize>,
}

impl SampleDecoder for TiffPageDecoder {
    /// Reorders the pages to match `layout`, so only the axes within a page may need a transpose.
    fn negotiate_order(&mut self, layout: &ImageLayout) -> (AxisOrder, usize) {
        let (shape, stored_order) = (layout.shape(), build_c_order(layout.shape().len()));
        let mut next_stride = 1;
        let is_page_axis = |&&axis: &&usize| {
            let stride = next_stride;
            next_stride *= shape[axis];
            stride < self.page_format.sample_count()
        };
        let mut order: AxisOrder = stored_order.iter().take_while(is_page_axis).copied().collect();
        let outer_shape = &shape[..shape.len() - order.len()];
        let outer_order: AxisOrder =
            layout.order().iter().copied().filter(|&axis| axis < outer_shape.len()).collect();
        let compute_page_stride = |axis: usize| outer_shape[axis + 1..].iter().product::<usize>();
        let find_page_index = |mut output_index: usize| {
            let axis_offsets = outer_order.iter().map(|&axis| {
                let coordinate = output_index % outer_shape[axis];
                output_index /= outer_shape[axis];
                coordinate * compute_page_stride(axis)
            });
            self.page_indices[axis_offsets.sum::<usize>()]
        };
        self.page_indices = (0..self.page_indices.len()).rev().map(find_page_index).collect();
        order.extend(outer_order);
        (order, self.page_format.sample_count())
    }

    fn decode_samples(&mut self, output: &mut [u8]) -> FileResult<()> {
        let page_bytes = self.page_format.byte_count();
        let batch_indices =
            self.page_indices.split_off(self.page_indices.len() - output.len() / page_bytes);
        let TiffReader { pages, input, .. } = &*self.reader;
        output
            .par_chunks_mut(page_bytes)
            .zip(batch_indices.par_iter().rev())
            .try_for_each(|(page_output, &index)| pages[index].decode_samples(input, page_output))
    }
}
