//! Reads angles from text: a list, or a table as pandas, R, spreadsheets and scanners write it.

use pgdl_core::ensure;

use crate::Result;
use crate::error::ReconstructError;

/// A header field that contains one of these names the column of the angles.
const COLUMN_NAMES: [&str; 5] = ["angle", "theta", "deg", "rot", "winkel"];

/// The fields of one line, whose number starts at 1.
struct Row<'a> {
    line_number: usize,
    fields: Vec<&'a str>,
}

impl Row<'_> {
    /// Returns whether no field is, or starts like, a number. pandas names a column `0`, after an empty
    /// field for its index.
    fn is_header(&self, line: &str) -> bool {
        let is_name = |field: &&str| {
            parse_angle(field).is_none()
                && field.parse::<f64>().is_err()
                && !field.starts_with(|character: char| character.is_ascii_digit())
        };
        self.fields.iter().all(is_name)
            || self.fields == ["0"]
                && line.trim_start_matches(['\u{feff}', '"']).starts_with([',', ';', '\t'])
                && line.len() <= 8
    }
}

/// Parses `token` as a finite number, accepting a decimal comma, a Unicode minus sign and a degree sign.
pub fn parse_angle(token: &str) -> Option<f64> {
    let angle: f64 = token
        .trim()
        .replace('\u{2212}', "-")
        .replace(',', ".")
        .trim_end_matches('°')
        .parse()
        .ok()?;
    angle.is_finite().then_some(angle)
}

/// Splits `line` into fields. A comma separates them unless it `is_decimal_comma`.
fn split_fields(line: &str, is_decimal_comma: bool) -> Vec<&str> {
    // R starts each printed line with the index of its first element, such as [12].
    let is_index = |text: &str| {
        text.trim_start().strip_prefix('[').is_some_and(|digits| digits.parse::<usize>().is_ok())
    };
    let line =
        line.split_once("] ").filter(|(start, _)| is_index(start)).map_or(line, |(_, rest)| rest);
    let is_separator = |character: char| {
        character.is_whitespace()
            || ";:[]()\"\u{1a}\u{feff}".contains(character)
            || character == ',' && !is_decimal_comma
    };
    line.split(is_separator)
        .map(|field| field.trim_matches(','))
        .filter(|field| !field.is_empty())
        .collect()
}

/// Splits a header `line` into names, which may contain spaces if it has another separator.
fn split_names(line: &str) -> Vec<String> {
    let has_separator = line.contains([',', ';', '\t']);
    let names = line
        .split(|character: char| ",;\t".contains(character) || character == ' ' && !has_separator);
    names
        .map(|name| name.trim().to_lowercase())
        .filter(|name| !name.is_empty() && !name.starts_with(['(', '[']))
        .collect()
}

fn is_monotonic(values: impl Iterator<Item = f64>) -> bool {
    let values: Vec<f64> = values.collect();
    values.is_sorted_by(|a, b| a < b) || values.is_sorted_by(|a, b| a > b)
}

/// Returns whether `rows` have two fields, the first of which counts up from 0 or 1.
fn has_index_column(rows: &[Row]) -> bool {
    let get_index =
        |row: &Row| row.fields[0].parse::<usize>().ok().filter(|_| row.fields.len() == 2);
    let first = rows.first().and_then(get_index).filter(|&first| first <= 1);
    rows.len() > 1
        && first.is_some_and(|first| {
            (first..).zip(rows).all(|(index, row)| get_index(row) == Some(index))
        })
}

/// Returns whether the commas of `lines` are decimal marks: no other reading gives whole numbers that
/// increase or decrease steadily.
fn has_decimal_commas(lines: &[&str], is_table: bool) -> bool {
    let count_commas = |field: &&str| field.matches(',').count();
    let iter_fields = || lines.iter().flat_map(|line| split_fields(line, true));
    if lines.iter().any(|line| line.contains('.') || line.contains(", "))
        || !iter_fields().all(|field| count_commas(&field) <= 1 && parse_angle(field).is_some())
    {
        return false;
    }
    let rows: Vec<Row> = lines
        .iter()
        .map(|line| Row { line_number: 0, fields: split_fields(line, false) })
        .filter(|row| !row.fields.is_empty())
        .collect();
    let is_list = is_monotonic(
        rows.iter().flat_map(|row| &row.fields).filter_map(|field| parse_angle(field)),
    );
    let is_indexed = has_index_column(&rows)
        && (is_table || is_monotonic(rows.iter().filter_map(|row| parse_angle(row.fields[1]))));
    iter_fields().count() > 1
        && !is_list
        && !is_indexed
        && !(is_table && lines.iter().all(|line| split_fields(line, true).len() == 1))
}

/// Parses the angles of `text`, in degrees.
pub fn parse_angle_table(text: &str) -> Result<Vec<f64>> {
    let lines = text
        .split('\n')
        .flat_map(|line| line.trim_end_matches('\r').split('\r'))
        .map(|line| line.split('#').next().unwrap_or_default());
    let build_row = |(line_number, line), is_decimal_comma| Row {
        line_number,
        fields: split_fields(line, is_decimal_comma),
    };
    let lines: Vec<(usize, &str)> =
        (1..).zip(lines).filter(|&(_, line)| !split_fields(line, false).is_empty()).collect();
    let is_header = |index: usize| {
        lines.len() > index + 1 && build_row(lines[index], false).is_header(lines[index].1)
    };
    let find_angle_column = |line: &str| {
        COLUMN_NAMES
            .iter()
            .find_map(|word| split_names(line).iter().position(|name| name.contains(word)))
    };
    // A scanner's log has a preamble before the header of its table.
    let is_table_header = |&index: &usize| {
        is_header(index) && !is_header(index + 1) && find_angle_column(lines[index].1).is_some()
    };
    let header_index = (0..lines.len()).find(is_table_header).or(is_header(0).then_some(0));
    let (header, body) =
        header_index.map_or(("", &lines[..]), |index| (lines[index].1, &lines[index + 1..]));
    let names = split_names(header);
    let is_table = names.len() > 1 || header.trim_start_matches(['\u{feff}', '"']).starts_with(',');
    let is_decimal_comma =
        has_decimal_commas(&body.iter().map(|&(_, line)| line).collect::<Vec<_>>(), is_table);
    let rows: Vec<Row> = body.iter().map(|&line| build_row(line, is_decimal_comma)).collect();
    // Columns are counted from the right, because R and pandas do not name the row labels.
    let named_column =
        find_angle_column(header).filter(|_| names.len() > 1).map(|column| names.len() - column);
    let has_labels = has_index_column(&rows)
        || header_index.is_some()
            && rows.iter().all(|row| row.fields.len() == 2)
            && (is_table || body.iter().all(|(_, line)| line.starts_with('"')));
    let column_from_right = named_column.or(has_labels.then_some(1));
    let is_radian = named_column
        .map_or(header.to_lowercase(), |column| names[names.len() - column].clone())
        .split(|character: char| !character.is_alphabetic())
        .any(|word| word.starts_with("rad") && "radians".starts_with(word));
    let mut angles = Vec::new();
    for Row { line_number, fields } in rows {
        let start = column_from_right.map_or(0, |column| fields.len().saturating_sub(column));
        for field in fields[start..].iter().take(column_from_right.map_or(usize::MAX, |_| 1)) {
            let angle = parse_angle(field).ok_or_else(|| ReconstructError::InvalidAngleToken {
                line_number,
                token: field.chars().take(40).collect(),
            })?;
            angles.push(if is_radian { angle.to_degrees() } else { angle });
        }
    }
    ensure!(!angles.is_empty(), ReconstructError::EmptyAngleList);
    Ok(angles)
}
