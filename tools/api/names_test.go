package main

import (
	"os"
	"regexp"
	"strings"
	"testing"
)

// In the tables of docs/names.md, code in the second column is ours.
func TestNamesPageNamesWhatExists(t *testing.T) {
	packages, err := load("../..")
	if err != nil {
		t.Fatal(err)
	}
	exists := map[string]bool{"netip.Addr": true}
	for _, line := range features(packages) {
		name, _, _ := strings.Cut(line, " ")
		exists[strings.TrimPrefix(name, "verbena.")] = true
	}
	page, err := os.ReadFile("../../docs/names.md")
	if err != nil {
		t.Fatal(err)
	}
	checked, code := 0, regexp.MustCompile("`([^`]+)`")
	for line := range strings.Lines(string(page)) {
		if cells := strings.Split(line, "|"); len(cells) == 4 {
			for _, m := range code.FindAllStringSubmatch(cells[2], -1) {
				if checked++; !exists[m[1]] {
					t.Errorf("there is no %s", m[1])
				}
			}
		}
	}
	if checked < 100 {
		t.Errorf("found only %d names; has the page's layout changed?", checked)
	}
}
