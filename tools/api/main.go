// Api checks that the public packages still have everything in api.txt, which
// lists their declarations one to a line. Run it from the module's root:
//
//	go run ./tools/api          # check
//	go run ./tools/api -add     # record what is new
//	go run ./tools/api -reset   # record the API as it is, even if that breaks programs
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
)

const baseline = "tools/api/api.txt"

type mode int

const (
	check mode = iota
	add
	reset
)

func main() {
	m := check
	flag.BoolFunc("add", "record what is new", func(string) error { m = add; return nil })
	flag.BoolFunc("reset", "record the API as it is, even if that breaks programs", func(string) error { m = reset; return nil })
	flag.Parse()
	packages, err := load(".")
	if err == nil {
		err = update(baseline, features(packages), m)
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "api:", err)
		os.Exit(1)
	}
	fmt.Println(baseline, "matches the public API")
}

// update sets the sorted lines against the file, and writes them if the mode allows.
func update(file string, now []string, m mode) error {
	if m != reset {
		text, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		recorded := strings.FieldsFunc(string(text), func(r rune) bool { return r == '\n' || r == '\r' })
		if gone := without(recorded, now); len(gone) > 0 {
			return listed("the API may only grow, but these were removed or changed", gone)
		}
		if m == check {
			return listed(`these are new; "go run ./tools/api -add" promises them for good`, without(now, recorded))
		}
	}
	return os.WriteFile(file, []byte(strings.Join(now, "\n")+"\n"), 0o644)
}

func without(lines, others []string) []string {
	return slices.DeleteFunc(slices.Clone(lines), func(line string) bool { return slices.Contains(others, line) })
}

// listed returns nil for no lines.
func listed(what string, lines []string) error {
	if len(lines) == 0 {
		return nil
	}
	return errors.New(what + ":\n\t" + strings.Join(lines, "\n\t"))
}
