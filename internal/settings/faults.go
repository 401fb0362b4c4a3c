package settings

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Faults are the faults to inject. Package verbena declares the same fields, and explains them.
type Faults struct {
	Drop, Duplicate, Reorder, Corrupt float64
	Delay                             time.Duration
	Down                              bool
	DownAfter                         time.Duration
	QPErrorAfter                      int
	Seed                              uint64
}

// Check refuses a value that is out of range.
func (f *Faults) Check() error {
	for _, p := range []struct {
		name  string
		value float64
	}{{"drop", f.Drop}, {"duplicate", f.Duplicate}, {"reorder", f.Reorder}, {"corrupt", f.Corrupt}} {
		if !(p.value >= 0 && p.value <= 1) {
			return fmt.Errorf("%s is %v, not a probability from 0 to 1 (or 0%% to 100%%)", p.name, p.value)
		}
	}
	if f.Delay < 0 || f.DownAfter < 0 || f.QPErrorAfter < 0 {
		return fmt.Errorf("delay (%v), down (%v) and qperror (%d) cannot be negative", f.Delay, f.DownAfter, f.QPErrorAfter)
	}
	return nil
}

var (
	// spaceAsComma finds a space that stands between two faults.
	spaceAsComma = regexp.MustCompile(`([^,;=\s])\s+([a-zA-Z_-]+\s*=|(?i:down)\b)`)
	faultAliases = map[string]string{"loss": "drop", "dup": "duplicate", "qperrorafter": "qperror", "downafter": "down"}
	dropJoiners  = strings.NewReplacer("-", "", "_", "")
)

// ParseFaults reads a list such as "drop=0.01, reorder=5%, seed=7".
func ParseFaults(s string) (Faults, error) {
	var f Faults
	seen := map[string]bool{}
	for range 2 { // the spaces on both sides of a bare "down" are overlapping matches
		s = spaceAsComma.ReplaceAllString(s, "$1,$2")
	}
	for item := range strings.FieldsFuncSeq(s, func(r rune) bool { return r == ',' || r == ';' }) {
		if item = strings.TrimSpace(item); item == "" {
			continue
		}
		name, value, _ := strings.Cut(item, "=")
		name = dropJoiners.Replace(squeeze(name))
		if alias, ok := faultAliases[name]; ok {
			name = alias
		}
		if seen[name] {
			return Faults{}, fmt.Errorf("%s is given twice", name)
		}
		seen[name] = true
		if err := f.set(name, strings.TrimSpace(value)); err != nil {
			return Faults{}, fmt.Errorf("%s: %w", item, err)
		}
	}
	if err := f.Check(); err != nil {
		return Faults{}, err
	}
	return f, nil
}

func (f *Faults) set(name, value string) (err error) {
	switch name {
	case "drop":
		f.Drop, err = parseProbability(value)
	case "duplicate":
		f.Duplicate, err = parseProbability(value)
	case "reorder":
		f.Reorder, err = parseProbability(value)
	case "corrupt":
		f.Corrupt, err = parseProbability(value)
	case "delay":
		f.Delay, err = ParseDuration(value)
	case "down":
		// "down=0" is a switch, and only "down=0s" a duration.
		var isSwitch bool
		if f.Down, isSwitch = parseSwitch(cmp.Or(value, "on")); !isSwitch {
			f.DownAfter, err = ParseDuration(value)
			f.Down = f.DownAfter == 0
		}
	case "qperror":
		var n uint64
		n, err = parseCount(value, 31)
		f.QPErrorAfter = int(n)
	case "seed":
		f.Seed, err = parseCount(value, 64)
	default:
		err = fmt.Errorf("no fault is called %q; there are drop, duplicate, reorder, corrupt, delay, down, qperror and seed", name)
	}
	return err
}

func parseProbability(s string) (float64, error) {
	number, percent := strings.CutSuffix(s, "%")
	p, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if err != nil {
		return 0, fmt.Errorf("%q is not a probability such as 0.01 or 1%%", s)
	}
	if percent {
		p /= 100
	}
	return p, nil
}

func parseCount(s string, bits int) (uint64, error) {
	n, err := strconv.ParseUint(s, 10, bits)
	if err != nil {
		return 0, fmt.Errorf("%q is not a whole number below 2^%d", s, bits)
	}
	return n, nil
}
