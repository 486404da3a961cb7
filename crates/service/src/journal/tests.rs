use serde_json::json;

use super::*;
use crate::Level;
use crate::record::Subject;

fn record(kind: &str, vm: &str, number: usize) -> Record {
    let guest = Subject { name: vm.into(), uuid: None };
    Record::new(
        kind,
        "hv",
        Some(&guest),
        json!({"id": number.to_string(), "severity": "high"}),
        &"w".repeat(600),
    )
}

fn drain(journal: &Journal, sink: &str) -> Vec<Record> {
    let mut all = Vec::new();
    while let Some(batch) = journal.next_batch(sink, 7, Duration::ZERO).unwrap() {
        journal.advance(sink, &batch, 0);
        all.extend(batch.records);
    }
    all
}

fn stored(state: &Path, guest: &str) -> Vec<Record> {
    let (query, mut all) = (Query { guest: Some(guest.into()), ..Query::default() }, Vec::new());
    let keep = |record| {
        all.push(record);
        true
    };
    history(state, &query, keep).unwrap();
    all
}

#[test]
fn each_sink_gets_what_it_takes_once_and_goes_on_where_it_was() {
    let state = tempfile::tempdir().unwrap();
    let (journal, _) = Journal::open(state.path(), History::default()).unwrap();
    let findings = Filter { class: Class::Findings, level: Level::High };
    journal.enrol("quick", Filter { class: Class::All, level: Level::Critical });
    journal.enrol("dead", findings);
    let kinds = ["process-start", "finding", "paused"];
    let all = Vec::from_iter((0..60).map(|number| record(kinds[number % 3], "web", number)));
    all.iter().for_each(|record| journal.push(record.clone(), Change::None));
    journal.flush();
    let of = |is_finding: bool| {
        Vec::from_iter(all.iter().filter(|it| (it.kind() == "finding") == is_finding).cloned())
    };
    assert_eq!(drain(&journal, "quick"), of(false));
    journal.close(Duration::ZERO);

    let (journal, _) = Journal::open(state.path(), History::default()).unwrap();
    for name in ["quick", "dead", "new"] {
        journal.enrol(name, findings);
    }
    assert_eq!(Vec::from_iter(journal.sinks().iter().map(|sink| sink.waiting)), [20, 0, 0]);
    assert_eq!((drain(&journal, "dead"), drain(&journal, "quick")), (of(true), Vec::new()));
    assert_eq!(stored(state.path(), "web"), all);
}

#[test]
fn a_flood_pushes_out_its_own_guest_and_each_loss_is_counted() {
    let (state, mut limits) = (tempfile::tempdir().unwrap(), History::default());
    limits.size.0 = 1 << 20;
    let (journal, _) = Journal::open(state.path(), limits).unwrap();
    journal.enrol("dead", Filter { class: Class::All, level: Level::Low });
    journal.push(record("process-start", "quiet", 0), Change::None);
    journal.push(record("finding", "loud", 0), Change::None);
    for number in 0..5000 {
        journal.push(record("process-start", "loud", number), Change::None);
    }
    journal.flush();
    let (sink, kept) = (journal.sinks().remove(0), drain(&journal, "dead"));
    assert!(journal.health().bytes <= 1 << 20 && sink.dropped > 3000, "{sink:?}");
    assert_eq!((sink.waiting, sink.waiting + sink.dropped), (kept.len() as u64, 5002));
    assert_eq!(
        (kept[1].text("vm"), kept[0].kind(), kept.last().unwrap().text("id")),
        ("quiet", "finding", "4999")
    );
}

#[test]
fn a_history_of_the_first_version_opens_whole_and_a_newer_one_is_refused() {
    let state = tempfile::tempdir().unwrap();
    let file = rusqlite::Connection::open(state.path().join(FILE)).unwrap();
    let line =
        json!({"kind": "finding", "time": "2126-01-01T00:00:00.000Z", "vm": "web", "id": "a"});
    file.execute_batch(&format!(
        "CREATE TABLE records (seq INTEGER PRIMARY KEY, time, vm, uuid, class, level, size, json, words);
        CREATE INDEX by_time ON records (time);
        CREATE TABLE sinks (name PRIMARY KEY, seq, findings_seq);
        CREATE TABLE open (machine, id, json, words, PRIMARY KEY (machine, id));
        INSERT INTO records VALUES (5, 4922899200000, 'web', '', 2, 3, 200, '{line}', 'words');
        INSERT INTO sinks VALUES ('nats', 4, 4);
        INSERT INTO open VALUES ('qemu-1-2', 'a', '{line}', 'words');
        PRAGMA user_version = 1;"
    ))
    .unwrap();
    let expected = Record { fields: line.as_object().unwrap().clone(), words: "words".into() };
    let (journal, open) = Journal::open(state.path(), History::default()).unwrap();
    journal.enrol("nats", Filter::default());
    assert_eq!(open, [("qemu-1-2".into(), expected.clone())]);
    assert_eq!(
        [drain(&journal, "nats"), stored(state.path(), "web")],
        [[expected.clone()], [expected]]
    );
    journal.close(Duration::ZERO);

    file.execute_batch("PRAGMA user_version = 2").unwrap();
    assert!(
        Journal::open(state.path(), History::default())
            .is_err_and(|error| error.message.contains("version 2"))
    );
}

#[test]
fn what_expires_before_a_sink_has_it_is_counted() {
    let state = tempfile::tempdir().unwrap();
    let (journal, _) = Journal::open(state.path(), History::default()).unwrap();
    journal.enrol("dead", Filter::default());
    let mut old = record("finding", "web", 0);
    old.fields["time"] = "2001-01-01T00:00:00.000Z".into();
    journal.push(old, Change::None);
    journal.push(record("finding", "web", 1), Change::None);
    journal.close(Duration::ZERO);
    journal.expire();
    let sink = journal.sinks().remove(0);
    assert_eq!((sink.waiting, sink.dropped, stored(state.path(), "web").len()), (1, 1, 1));
}

#[test]
fn a_finding_overtakes_a_backlog_and_comes_once() {
    let state = tempfile::tempdir().unwrap();
    let (journal, _) = Journal::open(state.path(), History::default()).unwrap();
    journal.enrol("slow", Filter::default());
    (0..100).for_each(|number| journal.push(record("hook-attach", "loud", number), Change::None));
    journal.push(record("finding", "quiet", 100), Change::None);
    journal.flush();
    let first = journal.next_batch("slow", 1, Duration::ZERO).unwrap().unwrap();
    assert_eq!(first.records[0].kind(), "finding");
    journal.advance("slow", &first, 0);
    journal.close(Duration::ZERO);

    let (journal, _) = Journal::open(state.path(), History::default()).unwrap();
    journal.enrol("slow", Filter::default());
    assert_eq!(journal.sinks()[0].waiting, 100);
    assert!(
        drain(&journal, "slow").iter().map(|it| it.text("id").parse::<usize>().unwrap()).eq(0..100)
    );
}
