//! A writer and its checker that run on through some trouble.

use exoscope_lab::Shell;

use crate::Result;
use crate::uses::wait_until;

/// The guest, and the method.
pub struct Ordeal<'a>(pub &'a Shell, pub &'a str);

impl Ordeal<'_> {
    pub fn begin(&self) -> Result<()> {
        self.0.run(&format!(
            "rm -f /tmp/stop; : >/tmp/ordeal; prove -u /tmp/stop {} >/tmp/ordeal 2>&1 &",
            self.1
        ))?;
        self.hear("started")
    }

    pub fn hear(&self, words: &str) -> Result<()> {
        wait_until(self.0, &format!("tail -n 1 /tmp/ordeal | grep -q '{words}'"))
    }

    pub fn end(&self) -> Result<String> {
        self.0.run("touch /tmp/stop")?;
        self.hear("^result")?;
        let output = self.0.run("cat /tmp/ordeal")?;
        assert!(output.contains(&format!("result {} missed 0 ", self.1)), "{output}");
        wait_until(self.0, "! pidof prove").map(|()| output)
    }
}
