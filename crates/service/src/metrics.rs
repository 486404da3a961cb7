//! Metrics for Prometheus. Their names and labels are public.

use std::sync::atomic::Ordering;

use prometheus::TextEncoder;
use prometheus::proto::{Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

use crate::hub::Hub;
use crate::status::{GuestStatus, Phase};
use crate::{Level, tame};

#[derive(Default)]
struct Page(Vec<MetricFamily>);

impl Page {
    /// One whose name ends in `_total` is a counter.
    fn add(&mut self, name: &str, help: &str, labels: &[(&str, &str)], value: f64) {
        let (name, is_counter) = (format!("exoscope_{name}"), name.ends_with("_total"));
        let pair = |&(name, value): &(&str, &str)| {
            let mut pair = LabelPair::default();
            pair.set_name(name.into());
            pair.set_value(tame(value));
            pair
        };
        let (mut metric, mut counter, mut gauge) =
            (Metric::default(), Counter::default(), Gauge::default());
        metric.set_label(labels.iter().map(pair).collect());
        counter.set_value(value);
        gauge.set_value(value);
        metric.set_counter(counter);
        metric.set_gauge(gauge);
        if let Some(family) = self.0.iter_mut().find(|family| family.name() == name) {
            return family.mut_metric().push(metric);
        }
        let mut family = MetricFamily::default();
        family.set_name(name);
        family.set_help(help.into());
        family.set_field_type(if is_counter { MetricType::COUNTER } else { MetricType::GAUGE });
        family.set_metric(vec![metric]);
        self.0.push(family);
    }

    fn add_guest(&mut self, guest: &GuestStatus) {
        let totals = &guest.totals;
        let mut add = |name, help, more: &[(&str, &str)], value| {
            self.add(
                name,
                help,
                &[&[("vm", &*guest.vm), ("target", &*guest.target)], more].concat(),
                value,
            );
        };
        let is_covered =
            matches!(guest.state, Phase::Watched | Phase::Paused) && guest.kernel.is_some();
        add("guest_covered", "Whether the guest's kernel is being read.", &[], is_covered.into());
        add("guest_late", "Whether a check is past its longest delay.", &[], guest.is_late.into());
        add("sweeps_total", "Looks at the guest.", &[], totals.sweeps as f64);
        add(
            "guest_cpu_seconds_total",
            "Processor time spent on the guest.",
            &[],
            totals.cpu_seconds,
        );
        add(
            "guest_failures_total",
            "Attempts to watch the guest that failed.",
            &[],
            totals.failures as f64,
        );
        add(
            "guest_dropped_records_total",
            "Events past the guest's limit.",
            &[],
            totals.dropped as f64,
        );
        for &(check, delay, longest) in &totals.delays {
            add(
                "check_delay_seconds",
                "Age of the oldest change that the check may have missed.",
                &[("check", check)],
                delay,
            );
            add(
                "check_longest_delay_seconds",
                "The limit on that age.",
                &[("check", check)],
                longest,
            );
        }
        for (&(check, level), &count) in &totals.raised {
            add(
                "findings_total",
                "Findings raised.",
                &[("check", check), ("severity", level.as_str())],
                count as f64,
            );
        }
        for (level, count) in Level::ALL.iter().zip(totals.open) {
            add(
                "open_findings",
                "Findings that have not been cleared.",
                &[("severity", level.as_str())],
                count as f64,
            );
        }
    }
}

pub(crate) fn page(hub: &Hub) -> String {
    let (host, mut page) = (hub.host_status(), Page::default());
    page.add("info", "The release.", &[("version", env!("CARGO_PKG_VERSION"))], 1.0);
    page.add(
        "cpu_ratio",
        "Share of a core that the service and its workers have used of late.",
        &[],
        host.usage,
    );
    host.budget.inspect(|&budget| {
        page.add("budget_ratio", "Share of a core that they may use.", &[], budget)
    });
    page.add(
        "behind",
        "Whether the longest delays are not being kept.",
        &[],
        host.is_behind.into(),
    );
    page.add(
        "discovery_failing",
        "Whether some guests cannot even be listed.",
        &[],
        host.problem.is_some().into(),
    );
    let is_stale = hub.has_stale_config.load(Ordering::Relaxed);
    page.add("reload_failing", "Whether the last reload was refused.", &[], is_stale.into());
    for phase in Phase::ALL {
        let count = host.guests.iter().filter(|guest| guest.state == phase).count();
        page.add("guests", "Guests in each state.", &[("state", phase.as_str())], count as f64);
    }
    page.add(
        "guests_left_out",
        "Guests that the configuration leaves out.",
        &[],
        host.left_out as f64,
    );
    if let Some(disk) = hub.journal.as_ref().map(|journal| journal.health()) {
        page.add("history_bytes", "Size of the history.", &[], disk.bytes as f64);
        page.add(
            "history_failing",
            "Whether the history cannot be written.",
            &[],
            disk.problem.is_some().into(),
        );
        page.add(
            "history_dropped_records_total",
            "Records that never reached the history.",
            &[],
            disk.lost as f64,
        );
    }
    for sink in &host.sinks {
        let mut add = |name, help, value| page.add(name, help, &[("sink", &sink.name)], value);
        add("sink_failing", "Whether the last delivery failed.", sink.problem.is_some().into());
        add("sink_waiting_records", "Records in the spool for the sink.", sink.waiting as f64);
        add(
            "sink_delivered_records_total",
            "Records that the sink has taken.",
            sink.delivered as f64,
        );
        add(
            "sink_dropped_records_total",
            "Records that the sink will never get.",
            sink.dropped as f64,
        );
    }
    host.guests.iter().for_each(|guest| page.add_guest(guest));
    TextEncoder::new().encode_to_string(&page.0).unwrap_or_default()
}
