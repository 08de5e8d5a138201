//! The rules that let the copy and the tail run side by side. There is no I/O here.
//!
//! A chunk shows its span as of some offset. The tail then replays the log over it, from that
//! offset or an earlier one, which is harmless since effects do not depend on what they overwrite.
//! Starting later would lose writes. Hence:
//!
//! - the tail applies an entry only within the spans that have landed;
//! - it never passes the offset of a chunk in flight, nor what the source has applied;
//! - so no chunk can show an offset below the tail.

use shardsplit_storage::Span;

struct Flight {
    span: Span,
    /// For each source, the offset that the chunk shows.
    offsets: Vec<u64>,
}

pub(crate) struct Ledger {
    /// Sorted; neighbours are joined.
    copied: Vec<Span>,
    flights: Vec<Flight>,
    /// For each source, the next offset to replay.
    tails: Vec<u64>,
}

impl Ledger {
    pub fn new(copied: Vec<Span>, tails: Vec<u64>) -> Self {
        Self { copied, flights: Vec::new(), tails }
    }

    pub fn copied(&self) -> &[Span] {
        &self.copied
    }

    pub fn tails(&self) -> &[u64] {
        &self.tails
    }

    pub fn in_flight(&self) -> usize {
        self.flights.len()
    }

    pub fn is_complete(&self) -> bool {
        self.copied == [Span::all()]
    }

    /// What has not landed.
    pub fn gaps(&self) -> Vec<Span> {
        complement(self.copied.iter().collect())
    }

    /// What has not landed and is not in flight.
    pub fn unclaimed(&self) -> Vec<Span> {
        complement(self.copied.iter().chain(self.flights.iter().map(|flight| &flight.span)).collect())
    }

    pub fn launch(&mut self, span: Span, offsets: Vec<u64>) {
        assert!(
            offsets.iter().zip(&self.tails).all(|(offset, tail)| offset >= tail),
            "a chunk is behind the tail"
        );
        self.flights.push(Flight { span, offsets });
    }

    /// Ends the flight that starts where `span` does. Whatever it did not reach is a gap again.
    pub fn land(&mut self, span: Span) {
        self.flights.retain(|flight| flight.span.start != span.start);
        if span.start < span.end {
            self.copied.insert(self.copied.partition_point(|copied| copied.start < span.start), span);
            self.copied.dedup_by(|next, joined| {
                let touches = joined.end == next.start;
                if touches {
                    joined.end = std::mem::take(&mut next.end);
                }
                touches
            });
        }
    }

    /// How far the tail of `source` may go, when the source has applied up to `applied`.
    pub fn tail_limit(&self, source: usize, applied: u64) -> u64 {
        self.flights.iter().map(|flight| flight.offsets[source]).fold(applied, u64::min)
    }

    pub fn advance_tail(&mut self, source: usize, offset: u64) {
        assert!(
            (self.tails[source]..=self.tail_limit(source, u64::MAX)).contains(&offset),
            "the tail passed a chunk"
        );
        self.tails[source] = offset;
    }
}

fn complement(mut spans: Vec<&Span>) -> Vec<Span> {
    spans.sort_by_key(|span| &span.start);
    let all = Span::all();
    let starts = [&all.start].into_iter().chain(spans.iter().map(|span| &span.end));
    let ends = spans.iter().map(|span| &span.start).chain([&all.end]);
    let gaps = starts.zip(ends).filter(|(start, end)| start < end);
    gaps.map(|(start, end)| Span { start: start.clone(), end: end.clone() }).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    type Records = BTreeMap<Vec<u8>, u64>;

    fn key(number: u8) -> Vec<u8> {
        vec![1, number]
    }

    /// An entry stores its own offset under a key, or deletes the key.
    fn replay(records: &mut Records, (key, put): &(Vec<u8>, bool), offset: u64) {
        match put {
            true => records.insert(key.clone(), offset),
            false => records.remove(key),
        };
    }

    #[test]
    fn any_schedule_with_crashes_ends_with_the_sources_records() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut log, mut source, mut target) = (Vec::new(), Records::new(), Records::new());
            let mut ledger = Ledger::new(Vec::new(), vec![0]);
            let mut recorded = (Vec::new(), vec![0]);
            let mut chunks: Vec<(Span, Records)> = Vec::new();
            while !(ledger.is_complete() && ledger.tails() == [log.len() as u64]) {
                let tail = ledger.tails()[0];
                match random.u8(..20) {
                    0..4 => {
                        log.push((key(random.u8(..8)), random.bool()));
                        replay(&mut source, log.last().unwrap(), log.len() as u64 - 1);
                    }
                    4..7 => {
                        let Some(gap) = random.choice(ledger.unclaimed()) else { continue };
                        let end = Some(key(random.u8(..9))).filter(|end| gap.start < *end && *end < gap.end);
                        let span = Span { end: end.unwrap_or(gap.end), start: gap.start };
                        ledger.launch(span.clone(), vec![log.len() as u64]);
                        chunks.push((span, source.clone()));
                    }
                    7..10 if !chunks.is_empty() => {
                        let (mut span, snapshot) = chunks.swap_remove(random.usize(..chunks.len()));
                        span.end =
                            Some(key(random.u8(..20))).filter(|end| span.contains(end)).unwrap_or(span.end);
                        target.extend(snapshot.into_iter().filter(|(key, _)| span.contains(key)));
                        ledger.land(span);
                    }
                    10..18 if tail < ledger.tail_limit(0, log.len() as u64) => {
                        if ledger.copied().iter().any(|span| span.contains(&log[tail as usize].0)) {
                            replay(&mut target, &log[tail as usize], tail);
                        }
                        ledger.advance_tail(0, tail + 1);
                    }
                    18 => recorded = (ledger.copied().to_vec(), ledger.tails().to_vec()),
                    19 if random.bool() => {
                        chunks.clear();
                        ledger = Ledger::new(recorded.0.clone(), recorded.1.clone());
                        target.retain(|key, _| !ledger.gaps().iter().any(|gap| gap.contains(key)));
                    }
                    _ => {}
                }
            }
            assert_eq!(target, source, "seed {seed}");
        }
    }
}
