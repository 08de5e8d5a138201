//! Latency and throughput over one round of `live`.

use std::time::Instant;

use anyhow::Result;
use plotters::coord::ranged1d::ValueFormatter;
use plotters::coord::types::RangedCoordf64;
use plotters::prelude::*;

use crate::Common;
use crate::live::Run;
use crate::load::{Latencies, Sample, Samples};

const BUCKETS: usize = 120;
const WRITES: RGBColor = RGBColor(0xd5, 0x5e, 0x00);
const READS: RGBColor = RGBColor(0x00, 0x72, 0xb2);
const FONT: (&str, u32) = ("sans-serif", 16);

type Chart<'a, 'b, Y> = ChartContext<'a, SVGBackend<'b>, Cartesian2d<RangedCoordf64, Y>>;
type Line = Vec<(f64, f64)>;

/// The picture, as SVG.
pub fn draw(run: &Run, common: &Common) -> Result<String> {
    let seconds = seconds(run, run.control.start)..seconds(run, run.during.end);
    let p99_ms = |samples: &[Sample], _| Latencies::of(samples).quantile_ms(0.99).max(0.01);
    let latencies =
        [&run.trace.writes, &run.trace.reads].map(|samples| line(run, samples, |sample| sample.due, p99_ms));
    let rate = |samples: &[Sample], seconds: f64| (samples.len() as f64 / seconds).max(100.0);
    let rates =
        [&run.trace.writes, &run.trace.reads].map(|samples| line(run, samples, |sample| sample.done, rate));
    let highest = |lines: &[Line; 2]| lines.iter().flatten().map(|point| point.1).fold(0.0, f64::max);

    let mut svg = String::new();
    {
        let root = SVGBackend::with_string(&mut svg, (900, 540)).into_drawing_area();
        root.fill(&WHITE)?;
        let title =
            format!("One shard of {} records splits under load", indicatif::HumanCount(common.records));
        let (top, bottom) = root.titled(&title, ("sans-serif", 24))?.split_vertically(290);
        let frame = |area| {
            let mut chart = ChartBuilder::on(area);
            chart.margin(12).x_label_area_size(44).y_label_area_size(76);
            chart
        };
        let ceiling = (highest(&latencies) * 3.0).max(100.0);
        let mut chart = frame(&top).build_cartesian_2d(seconds.clone(), (0.01..ceiling).log_scale())?;
        panel(&mut chart, run, "p99 latency, ms", latencies)?;
        chart.configure_series_labels().label_font(FONT).position(SeriesLabelPosition::UpperLeft).draw()?;
        let [copied, held] =
            [run.timeline.copied, run.timeline.held].map(|instant| self::seconds(run, instant));
        let margin = (seconds.end - seconds.start) / 150.0;
        let notes = [
            (format!("copy, {copied:.1} s"), 0.0),
            (format!("cutover: writes wait {:.2} ms", run.pause_ms()), held),
        ];
        chart.draw_series(notes.map(|(note, at)| Text::new(note, (at + margin, ceiling / 1.3), FONT)))?;

        let mut chart =
            frame(&bottom).build_cartesian_2d(seconds, (100.0..highest(&rates) * 4.0).log_scale())?;
        panel(&mut chart, run, "requests a second", rates)?;
        root.present()?;
    }
    Ok(svg)
}

/// Since the split was asked for.
fn seconds(run: &Run, instant: Instant) -> f64 {
    (instant - run.during.start).as_secs_f64() - (run.during.start - instant).as_secs_f64()
}

/// One `figure` for each slice of the round, from its samples and its length in seconds.
fn line(
    run: &Run,
    samples: &Samples,
    time: fn(&Sample) -> Instant,
    figure: impl Fn(&[Sample], f64) -> f64,
) -> Line {
    let width = (run.during.end - run.control.start).as_secs_f64() / BUCKETS as f64;
    let mut buckets = vec![Vec::new(); BUCKETS];
    for sample in
        samples.0.iter().filter(|sample| (run.control.start..run.during.end).contains(&time(sample)))
    {
        let index = ((time(sample) - run.control.start).as_secs_f64() / width) as usize;
        buckets[index.min(BUCKETS - 1)].push(*sample);
    }
    let middle = |index| seconds(run, run.control.start) + (index as f64 + 0.5) * width;
    buckets.iter().enumerate().map(|(index, bucket)| (middle(index), figure(bucket, width))).collect()
}

fn panel<'a, 'b: 'a, Y>(chart: &mut Chart<'a, 'b, Y>, run: &Run, label: &str, lines: [Line; 2]) -> Result<()>
where
    Y: Ranged<ValueType = f64> + ValueFormatter<f64>,
{
    let plain = |number: &f64| match number {
        1000.0.. => format!("{:.0}k", number / 1000.0),
        _ => format!("{}", (number * 100.0).round() / 100.0),
    };
    let (low, high) = (chart.y_range().start, chart.y_range().end);
    let [held, retired] = [run.timeline.held, run.timeline.retired].map(|instant| seconds(run, instant));
    chart.draw_series([Rectangle::new([(0.0, low), (retired, high)], BLACK.mix(0.08).filled())])?;
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).disable_x_mesh().bold_line_style(BLACK.mix(0.1)).label_style(FONT).y_labels(6);
    mesh.x_desc("seconds since the split began")
        .y_desc(label)
        .x_label_formatter(&plain)
        .y_label_formatter(&plain)
        .draw()?;
    chart.draw_series(LineSeries::new([(held, low), (held, high)], BLACK))?;
    for (line, (name, colour)) in lines.into_iter().zip([("synced writes", WRITES), ("reads", READS)]) {
        let style = colour.stroke_width(2);
        chart
            .draw_series(LineSeries::new(line, style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    Ok(())
}
