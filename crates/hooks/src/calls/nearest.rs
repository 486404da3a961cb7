//! Suggestions for a name that is not known.

const MOST: usize = 5;

/// Up to five known names, best first: those a few slips away, then those that contain the name.
pub fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Vec<String> {
    let name = name.to_ascii_lowercase();
    let slips = (name.len() / 3).clamp(1, 3);
    let letters = letters(&name);
    let mut best: Vec<(usize, &str)> = Vec::new();
    for candidate in known {
        // One slip adds or drops at most two letters. Few names get as far as the slow measure.
        let is_close = candidate.len().abs_diff(name.len()) <= slips
            && (letters ^ self::letters(candidate)).count_ones() as usize <= 2 * slips;
        let distance =
            is_close.then(|| strsim::osa_distance(&name, &candidate.to_ascii_lowercase()));
        let rank = match distance {
            Some(distance) if distance <= slips => distance,
            _ if name.len() >= 3 && candidate.contains(&name) => slips + candidate.len(),
            _ => continue,
        };
        if let Err(place) = best.binary_search(&(rank, candidate)) {
            best.insert(place, (rank, candidate));
            best.truncate(MOST);
        }
    }
    best.into_iter().map(|(_, name)| name.into()).collect()
}

/// Which characters occur, roughly.
fn letters(name: &str) -> u64 {
    name.bytes().fold(0, |set, byte| set | 1 << (byte.to_ascii_lowercase() % 64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_come_before_longer_names_and_each_name_comes_once() {
        let known = ["do_vfs_read", "vfs_write", "vfs_readv", "vfs_read", "vfs_read", "schedule"];
        let near = |name| nearest(name, known.into_iter());
        assert_eq!(near("VFS_raed"), ["vfs_read", "vfs_readv"]);
        assert_eq!(near("read"), ["vfs_read", "vfs_readv", "do_vfs_read"]);
        assert!(near("").is_empty() && near("nothing_like_it").is_empty());
    }

    #[test]
    fn only_the_best_five_of_many_are_given() {
        let known: Vec<String> = (0..150_000).rev().map(|index| format!("f_{index}")).collect();
        let near = nearest("f_x", known.iter().map(String::as_str));
        assert_eq!(near, ["f_0", "f_1", "f_2", "f_3", "f_4"]);
    }
}
